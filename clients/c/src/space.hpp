// An observation space or an action space, as the user declares it.
#pragma once

#include "arrays.hpp"

namespace stepwire {

// A space that is no Dict. Its values are arrays of one type.
struct Leaf {
    // With `each`, there is a bound for each element, and otherwise one for all.
    static Leaf box(const ArrayType& type, const double* low, const double* high, bool each);
    static Leaf discrete(int n);
    static Leaf multi_discrete(int count, const int* n);
    static Leaf multi_binary(int count);

    bool is_discrete() const { return !choices.empty() && type.shape.empty(); }

    ArrayType type;
    Json description;
    std::vector<int> choices;  // how many values each element has; empty for a Box
    std::string key = "";      // with those of the Dicts around it; empty for a whole space
    std::size_t offset = 0;    // in a row, which is each leaf's bytes in turn
};

// It owns the leaves, in the protocol's order, and the Dicts that they lie in.
class Space {
public:
    explicit Space(const char* role) : role_(role) {}

    void add(const char* key, Leaf leaf);
    const std::vector<Leaf>& leaves() const { return leaves_; }
    // Throws std::invalid_argument, with the keys that there are.
    std::size_t index_of(const char* key) const;
    std::string name_of(const Leaf& leaf) const;

    Json describe() const;
    // The schema of a row in a frame, or nil if it has too many parts for that.
    Json schema() const;
    Json value(const std::uint8_t* row) const;

private:
    // `of_leaf` of each leaf, within `of_dict` of a map for each Dict.
    template <class OfLeaf, class OfDict>
    Json fold(const Json& node, const OfLeaf& of_leaf, const OfDict& of_dict) const;

    std::string role_;
    Json tree_;  // maps for Dicts, with each leaf's whole key in its place
    std::vector<Leaf> leaves_;
};

}  // namespace stepwire
