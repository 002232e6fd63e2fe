#include "arrays.hpp"

#include <cmath>
#include <iterator>

namespace stepwire {
namespace {

// In the order of stepwire_dtype.
constexpr Dtype kDtypes[] = {{'f', 4}, {'f', 8}, {'i', 1}, {'i', 2}, {'i', 4}, {'i', 8},
                             {'u', 1}, {'u', 2}, {'u', 4}, {'u', 8}, {'b', 1}};
constexpr Dtype kHalf{'f', 2};  // only ever read, from a trainer's actions
constexpr int kMostAxes = 30;
constexpr std::size_t kLargestArray = std::size_t(1) << 30;

long double read_half(std::uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                        : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                       : std::ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

}  // namespace

Dtype Dtype::of(stepwire_dtype declared) {
    if (std::size_t(declared) >= std::size(kDtypes))
        throw std::invalid_argument("the dtype is not one of stepwire_dtype");
    return kDtypes[declared];
}

Dtype Dtype::parse(const std::string& typestr) {
    for (const Dtype& known : kDtypes)
        if (known.typestr() == typestr) return known;
    if (kHalf.typestr() == typestr) return kHalf;
    throw std::invalid_argument("the C library cannot read numbers of the dtype '" +
                                printable(typestr) + "'; have the trainer send the space's dtype");
}

std::string Dtype::typestr() const { return {size == 1 ? '|' : '<', kind, char('0' + size)}; }

long double Dtype::lowest() const { return kind == 'i' ? -highest() - 1 : 0; }

long double Dtype::highest() const {
    return kind == 'b' ? 1 : UINT64_MAX >> (64 - 8 * size + (kind == 'i'));
}

bool Dtype::holds(long double number) const {
    return kind == 'f' ||
           (number >= lowest() && number <= highest() && number == std::trunc(number));
}

long double Dtype::read(const std::uint8_t* from) const {
    if (*this == kHalf) return read_half(load<std::uint16_t>(from));
    if (kind == 'f') return size == 4 ? load<float>(from) : load<double>(from);
    std::uint64_t bits = kind == 'i' && from[size - 1] >> 7 ? UINT64_MAX : 0;
    std::memcpy(&bits, from, size);
    if (kind == 'i') return std::int64_t(bits);
    return bits;
}

void Dtype::write(long double number, std::uint8_t* to) const {
    const auto store = [&](auto converted) { std::memcpy(to, &converted, size); };
    if (kind == 'f' && size == 4) store(float(number));
    else if (kind == 'f') store(double(number));
    else if (kind == 'i') store(std::int64_t(number));
    else store(std::uint64_t(number));
}

ArrayType::ArrayType(Dtype dtype, int ndim, const int* sizes) : dtype(dtype) {
    if (ndim < 0 || ndim > kMostAxes || (ndim && !sizes))
        throw std::invalid_argument("a shape must have from 0 to 30 axes, and a size for each");
    shape.assign(sizes, sizes + ndim);
    for (const int size : shape) {
        if (size < 0 || (size && bytes() > kLargestArray / std::size_t(size)))
            throw std::invalid_argument("a shape's sizes must not be negative, nor pass 1 GiB");
        count *= std::size_t(size);
    }
}

Json ArrayType::describe(const char* tag) const {
    return {{tag, "array"}, {"dtype", dtype.typestr()}, {"shape", shape}};
}

Json ArrayType::value(const std::uint8_t* data) const {
    Json array = describe("$");
    array["data"] = Json::binary(Bytes(data, data + bytes()));
    return array;
}

}  // namespace stepwire
