#include "space.hpp"

#include <algorithm>
#include <cmath>

#include "schemas.hpp"
#include "values.hpp"

namespace stepwire {
namespace {

Json describe_bound(const Dtype& dtype, long double bound) {
    if (dtype.kind == 'f') return double(bound);
    if (std::isinf(bound)) bound = bound < 0 ? dtype.lowest() : dtype.highest();
    if (!dtype.holds(bound))
        throw std::invalid_argument("a bound must be a whole number that the dtype can hold");
    return bound < 0 ? Json(std::int64_t(bound)) : Json(std::uint64_t(bound));
}

}  // namespace

Leaf Leaf::box(const ArrayType& type, const double* low, const double* high, bool each) {
    if (!low || !high) throw std::invalid_argument("the bounds must not be NULL");
    Json lows = Json::array(), highs = Json::array(), description = type.describe("type");
    for (std::size_t at = 0; at < (each ? type.count : 1); ++at) {
        if (!(low[at] <= high[at])) throw std::invalid_argument("low must be at most high");
        lows.push_back(describe_bound(type.dtype, low[at]));
        highs.push_back(describe_bound(type.dtype, high[at]));
    }
    description["type"] = "box";
    description["low"] = each ? lows : lows[0];
    description["high"] = each ? highs : highs[0];
    return {type, description, {}};
}

Leaf Leaf::discrete(int n) {
    return {{Dtype::of(STEPWIRE_INT64), 0, nullptr}, {{"type", "discrete"}, {"n", n}}, {n}};
}

Leaf Leaf::multi_discrete(int count, const int* n) {
    const ArrayType type(Dtype::of(STEPWIRE_INT64), 1, &count);
    if (!n) throw std::invalid_argument("n must not be NULL");
    const std::vector<int> choices(n, n + count);
    return {type, {{"type", "multi_discrete"}, {"shape", type.shape}, {"n", choices}}, choices};
}

Leaf Leaf::multi_binary(int count) {
    const ArrayType type(Dtype::of(STEPWIRE_INT8), 1, &count);
    return {type, {{"type", "multi_binary"}, {"n", count}}, std::vector<int>(type.count, 2)};
}

template <class OfLeaf, class OfDict>
Json Space::fold(const Json& node, const OfLeaf& of_leaf, const OfDict& of_dict) const {
    if (node.is_string()) return of_leaf(leaves_[index_of(as_text(node).c_str())]);
    Json map = Json::object();
    for (const auto& entry : node.items()) map[entry.key()] = fold(entry.value(), of_leaf, of_dict);
    return of_dict(std::move(map));
}

void Space::add(const char* key, Leaf leaf) {
    leaf.key = key ? key : "";
    const auto refuse = [&](const char* why) { return std::invalid_argument(name_of(leaf) + why); };
    const auto is_empty = [](int choices) { return choices < 1; };
    if (!leaf.type.count || std::any_of(leaf.choices.begin(), leaf.choices.end(), is_empty))
        throw refuse(" is empty; every size and every n must be at least 1");
    if (leaf.key.size() > kLongestKey || leaf.key != valid_utf8(leaf.key))
        throw refuse(" must have a key of at most 256 bytes of UTF-8");

    Json* node = &tree_;
    for (std::size_t start = 0, end = 0; end < leaf.key.size(); start = end + 1) {
        end = std::min(leaf.key.find('/', start), leaf.key.size());
        if (end == start) throw refuse(" has an empty part in its key");
        if (node->is_string()) break;
        node = &(*node)[leaf.key.substr(start, end - start)];
    }
    if (!node->is_null())
        throw refuse(" clashes with an earlier declaration; give each entry a key of its own");
    *node = leaf.key;
    leaves_.push_back(std::move(leaf));

    // The protocol's order is depth first, which need not be the order of declaration.
    std::vector<Leaf> ordered;
    std::size_t offset = 0;
    const auto place = [&](const Leaf& each) {
        ordered.push_back(each);
        ordered.back().offset = std::exchange(offset, offset + each.type.bytes());
        return Json();
    };
    fold(tree_, place, [](Json) { return Json(); });
    leaves_ = std::move(ordered);
}

std::size_t Space::index_of(const char* key) const {
    if (!key) key = "";
    for (std::size_t index = 0; index < leaves_.size(); ++index)
        if (leaves_[index].key == key) return index;
    std::string known;
    for (const Leaf& leaf : leaves_)
        known += (known.empty() ? "" : ", ") + (leaf.key.empty() ? "NULL" : "'" + leaf.key + "'");
    throw std::invalid_argument("the " + role_ + " has no key '" + key + "'; use " + known);
}

std::string Space::name_of(const Leaf& leaf) const {
    return "the " + role_ + (leaf.key.empty() ? "" : " '" + leaf.key + "'");
}

Json Space::describe() const {
    if (leaves_.empty())
        throw std::invalid_argument("no " + role_ + " space is declared; call stepwire_box or " +
                                    "stepwire_discrete first");
    const auto of_dict = [](Json map) -> Json {
        Json pairs = Json::array();
        for (const auto& entry : map.items())
            pairs.push_back(Json::array({entry.key(), entry.value()}));
        return {{"type", "dict"}, {"spaces", pairs}};
    };
    return fold(tree_, [](const Leaf& leaf) { return leaf.description; }, of_dict);
}

Json Space::schema() const {
    std::size_t parts = leaves_.size();
    const auto of_leaf = [](const Leaf& leaf) {
        return leaf.is_discrete() ? Json{{"type", "int"}} : leaf.type.describe("type");
    };
    const Json schema = fold(tree_, of_leaf, [&](Json map) { return ++parts, dict_schema(map); });
    return parts <= kMostSchemaParts ? schema : Json();
}

Json Space::value(const std::uint8_t* row) const {
    const auto of_leaf = [&](const Leaf& leaf) {
        const std::uint8_t* data = row + leaf.offset;
        return leaf.is_discrete() ? Json(load<std::int64_t>(data)) : leaf.type.value(data);
    };
    return fold(tree_, of_leaf, dict_value);
}

}  // namespace stepwire
