// Descriptors, and the memory that the server shares through them.
#pragma once

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "bytes.hpp"

namespace stepwire {

// It owns a file descriptor, or -1.
class Descriptor {
public:
    explicit Descriptor(int fd = -1) : fd_(fd) {}
    Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
    ~Descriptor() {
        if (fd_ >= 0) ::close(fd_);
    }

    int get() const { return fd_; }

private:
    int fd_;
};

// It owns a file of the server's and its mapping. The server seals the file against shrinking.
class SharedMemory {
public:
    explicit SharedMemory(Descriptor file) : file_(std::move(file)) {}
    ~SharedMemory() { unmap(); }

    // The file is mapped when it is first used, since it has no size before the first request.
    std::uint8_t* span(std::uint64_t offset, std::size_t size) {
        if (!holds(offset, size) && !is_in_place_) map();
        if (!holds(offset, size)) throw ProtocolError("it named a place outside its shared memory");
        return start_ + offset;
    }

    // Maps it now and never again, so that what `span` gives stays good.
    void keep_in_place() {
        map();
        is_in_place_ = true;
    }

private:
    bool holds(std::uint64_t offset, std::size_t size) const {
        return offset <= size_ && size <= size_ - offset;
    }

    void map() {
        struct stat status;
        if (::fstat(file_.get(), &status) || std::size_t(status.st_size) <= size_) return;
        const auto size = std::size_t(status.st_size);
        void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
        if (start == MAP_FAILED)
            throw std::system_error(errno, std::generic_category(), "cannot map the shared memory");
        unmap();
        start_ = static_cast<std::uint8_t*>(start);
        size_ = size;
    }

    void unmap() {
        if (start_) ::munmap(start_, size_);
    }

    Descriptor file_;
    std::uint8_t* start_ = nullptr;
    std::size_t size_ = 0;
    bool is_in_place_ = false;
};

}  // namespace stepwire
