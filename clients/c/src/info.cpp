#include "info.hpp"

#include "values.hpp"

namespace stepwire {

void Info::set(const char* key, Kind kind, const ArrayType& type, const void* data,
               std::size_t size) {
    if (!key || (size && !data))
        throw std::invalid_argument("an info's key and value must not be NULL");
    const std::string name = valid_utf8(key);
    std::size_t at = 0;
    while (at < size_ && entries_[at].key != name) ++at;
    if (at == entries_.size()) entries_.emplace_back();
    Entry& entry = entries_[at];
    entry.key = name;
    entry.kind = kind;
    entry.type = type;
    entry.data.clear();
    append(entry.data, data, size);
    if (at == size_) ++size_;
}

void Info::set_text(const char* key, const std::string& value) {
    const std::string text = valid_utf8(value);
    set(key, Kind::Text, {}, text.data(), text.size());
}

void Info::set_array(const char* key, const ArrayType& type, const void* data) {
    set(key, Kind::Array, type, data, type.bytes());
}

Json Info::Entry::value() const {
    switch (kind) {
        case Kind::Bool: return data[0] != 0;
        case Kind::Int: return load<std::int64_t>(data.data());
        case Kind::Float: return load<double>(data.data());
        case Kind::Text: return std::string(data.begin(), data.end());
        default: return type.value(data.data());
    }
}

Json Info::Entry::schema() const {
    if (kind == Kind::Array) return type.describe("type");
    return {{"type", kind == Kind::Bool ? "bool" : kind == Kind::Int ? "int" : "float"}};
}

Json Info::value() const {
    Json map = Json::object();
    for (std::size_t at = 0; at < size_; ++at) map[entries_[at].key] = entries_[at].value();
    return dict_value(std::move(map));
}

std::uint8_t Info::schema_in(SchemaTable& schemas) const {
    if (empty() || size_ >= kMostSchemaParts) return 0;
    std::string signature;
    for (std::size_t at = 0; at < size_; ++at) {
        const auto& [key, kind, type, data] = entries_[at];
        if (kind == Kind::Text || key.size() > kLongestKey || data.empty()) return 0;
        signature += key;
        signature += {'\0', char(kind), type.dtype.kind, char(type.dtype.size)};
        for (const int size : type.shape) signature += std::to_string(size) + ',';
        signature += ';';
    }
    return schemas.number(signature, [&] {
        Json map = Json::object();
        for (std::size_t at = 0; at < size_; ++at) map[entries_[at].key] = entries_[at].schema();
        return dict_schema(map);
    });
}

void Info::append_row(Bytes& to) const {
    for (std::size_t at = 0; at < size_; ++at) append(to, entries_[at].data);
}

}  // namespace stepwire
