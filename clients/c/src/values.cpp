#include "values.hpp"

#include <xxhash.h>

#include "arrays.hpp"

namespace stepwire {

Json dict_value(Json map) {
    if (!map.contains("$")) return map;
    Json pairs = Json::array();
    for (const auto& entry : map.items())
        pairs.push_back(Json::array({entry.key(), entry.value()}));
    return {{"$", "dict"}, {"items", pairs}};
}

const Json& dict_entry(const Json& dict, const char* key) {
    static const Json nil;
    if (!dict.contains("$")) return field(dict, key);
    for (const Json& pair : as_list(field(dict, "items")))
        if (pair.at(0) == key) return pair.at(1);
    return nil;
}

bool collect_numbers(const Json& value, std::vector<double>& numbers) {
    const Json& tag = field(value, "$");
    if (value.is_number() || value.is_boolean()) {
        numbers.push_back(value.is_boolean() ? value.get<bool>() : value.get<double>());
    } else if (value.is_array() || tag == "tuple") {
        for (const Json& item : value.is_array() ? value : as_list(field(value, "items")))
            if (!collect_numbers(item, numbers)) return false;
    } else if (tag == "array" || tag == "scalar") {
        const Dtype dtype = Dtype::parse(as_text(field(value, "dtype")));
        for (Cursor data(as_bytes(field(value, "data"))); data.left();)
            numbers.push_back(double(dtype.read(data.take(dtype.size))));
    } else {
        return false;
    }
    return true;
}

std::optional<std::uint64_t> read_seed(const Json& value) {
    if (value.is_null()) return std::nullopt;
    if (field(value, "$") != "int") return as_count(value);
    const std::string& digits = as_text(field(value, "data"));
    return XXH3_64bits(digits.data(), digits.size());
}

}  // namespace stepwire
