// Schemas: the keys and types of infos and final observations, which are announced once.
#pragma once

#include <unordered_map>

#include "messages.hpp"

namespace stepwire {

constexpr std::size_t kMostSchemaParts = 256;

// The schema of a dict, from a map of its entries' schemas.
inline Json dict_schema(const Json& map) {
    Json keys = Json::array(), items = Json::array();
    for (const auto& entry : map.items()) {
        keys.push_back(entry.key());
        items.push_back(entry.value());
    }
    return {{"type", "dict"}, {"keys", keys}, {"items", items}};
}

// It owns the schemas' numbers, and those that the server has yet to hear of.
class SchemaTable {
public:
    // The number of the schema that `signature` stands for, or 0 if it can have none. `describe` is
    // called for a new one, and gives the schema or nil.
    template <class Describe>
    std::uint8_t number(const std::string& signature, const Describe& describe) {
        if (const auto found = numbers_.find(signature); found != numbers_.end())
            return found->second;
        if (numbers_.size() == UINT8_MAX) return 0;
        Json schema = describe();
        if (schema.is_null()) return 0;
        unannounced.push_back(std::move(schema));
        const auto next = std::uint8_t(numbers_.size() + 1);
        return numbers_[signature] = next;
    }

    Json unannounced;  // a list, or nil

private:
    std::unordered_map<std::string, std::uint8_t> numbers_;
};

}  // namespace stepwire
