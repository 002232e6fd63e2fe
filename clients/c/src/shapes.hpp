// Shapes: the keys and types of infos and final observations, which are announced once.
#pragma once

#include <unordered_map>

#include "messages.hpp"

namespace stepwire {

constexpr std::size_t kMostShapeParts = 256;

// The shape of a dict, from a map of its entries' shapes.
inline Json dict_shape(const Json& map) {
    Json keys = Json::array(), items = Json::array();
    for (const auto& entry : map.items()) {
        keys.push_back(entry.key());
        items.push_back(entry.value());
    }
    return {{"type", "dict"}, {"keys", keys}, {"items", items}};
}

// It owns the shapes' numbers, and those that the server has yet to hear of.
class ShapeTable {
public:
    // The number of the shape that `signature` stands for, or 0 if it can have none. `describe` is
    // called for a new one, and gives the shape or nil.
    template <class Describe>
    std::uint8_t number(const std::string& signature, const Describe& describe) {
        if (const auto found = numbers_.find(signature); found != numbers_.end())
            return found->second;
        if (numbers_.size() == UINT8_MAX) return 0;
        Json shape = describe();
        if (shape.is_null()) return 0;
        unannounced.push_back(std::move(shape));
        const auto next = std::uint8_t(numbers_.size() + 1);
        return numbers_[signature] = next;
    }

    Json unannounced;  // a list, or nil

private:
    std::unordered_map<std::string, std::uint8_t> numbers_;
};

}  // namespace stepwire
