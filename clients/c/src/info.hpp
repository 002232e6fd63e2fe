// The info of one step or reset.
#pragma once

#include "arrays.hpp"
#include "schemas.hpp"

namespace stepwire {

// It owns a copy of each entry, and gives them as a value or as a row of a frame.
class Info {
public:
    void clear() { size_ = 0; }
    bool empty() const { return size_ == 0; }

    // A key that is given again keeps its place, as in a Python dict.
    void set_bool(const char* key, bool value) { set(key, Kind::Bool, {}, &value, 1); }
    void set_int(const char* key, std::int64_t value) { set(key, Kind::Int, {}, &value, 8); }
    void set_float(const char* key, double value) { set(key, Kind::Float, {}, &value, 8); }
    void set_text(const char* key, const std::string& value);
    void set_array(const char* key, const ArrayType& type, const void* data);

    Json value() const;
    // Its number in the table, or 0 if it is empty or must travel as a value.
    std::uint8_t schema_in(SchemaTable& schemas) const;
    void append_row(Bytes& to) const;

private:
    enum class Kind : char { Bool, Int, Float, Text, Array };

    struct Entry {
        std::string key;
        Kind kind;
        ArrayType type;
        Bytes data;

        Json value() const;
        Json schema() const;
    };

    void set(const char* key, Kind kind, const ArrayType& type, const void* data, std::size_t size);

    std::vector<Entry> entries_;  // those past size_ are kept only for their memory
    std::size_t size_ = 0;
};

}  // namespace stepwire
