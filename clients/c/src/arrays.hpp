// The types of numbers, the shapes of arrays, and converting a number to another type.
#pragma once

#include "messages.hpp"
#include "stepwire.h"

namespace stepwire {

// As in a numpy typestr: the kind is f, i, u or b.
struct Dtype {
    char kind;
    std::size_t size;

    static Dtype of(stepwire_dtype declared);
    // Throws std::invalid_argument for one that C has no use for, such as a complex number.
    static Dtype parse(const std::string& typestr);

    bool operator==(const Dtype& other) const { return kind == other.kind && size == other.size; }
    std::string typestr() const;
    // An integer type's limits.
    long double lowest() const;
    long double highest() const;
    // A float type takes any number, by rounding it.
    bool holds(long double number) const;
    long double read(const std::uint8_t* from) const;
    void write(long double number, std::uint8_t* to) const;
};

// An array's dtype and shape.
struct ArrayType {
    ArrayType() = default;
    // Throws std::invalid_argument for a shape that is negative or too large.
    ArrayType(Dtype dtype, int ndim, const int* shape);

    std::size_t bytes() const { return count * dtype.size; }
    // With `tag` "type" it is the array's schema in a frame, and with "$" the start of its value.
    Json describe(const char* tag) const;
    Json value(const std::uint8_t* data) const;

    Dtype dtype{'u', 1};
    std::vector<int> shape;
    std::size_t count = 1;
};

}  // namespace stepwire
