// The mailbox of a shm:// connection, through which a message passes with no system call.
#pragma once

#include <semaphore.h>

#include "memory.hpp"

namespace stepwire {

// It owns the mapping of both boxes.
class Mailbox {
public:
    explicit Mailbox(Descriptor file)
        : memory_(std::move(file)),
          incoming_(reinterpret_cast<Box*>(memory_.span(0, 2 * sizeof(Box)))),
          outgoing_(incoming_ + 1) {}

    // Whether the server's semaphores are this C library's. A 32-bit program's differ, for one.
    // Ask before the first message.
    bool fits() const {
        alignas(sem_t) std::uint8_t ours[offsetof(Box, size)] = {};
        return !sem_init(reinterpret_cast<sem_t*>(ours), 1, 0) &&
               !std::memcmp(ours, outgoing_, sizeof ours);
    }

    // Returns false if the message must go by the socket.
    bool put(const Bytes& message) {
        int count = 0;
        if (message.size() > kCapacity || sem_getvalue(&outgoing_->full, &count) || count)
            return false;
        std::memcpy(outgoing_->message, message.data(), message.size());
        outgoing_->size = message.size();
        return sem_post(&outgoing_->full) == 0;
    }

    bool take(Bytes& message) {
        if (sem_trywait(&incoming_->full)) return false;
        const std::uint64_t size = __atomic_load_n(&incoming_->size, __ATOMIC_RELAXED);
        if (size > kCapacity) throw ProtocolError("it has written over the mailbox");
        message.assign(incoming_->message, incoming_->message + size);
        return true;
    }

    bool server_sleeps() const {
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
        return __atomic_load_n(&outgoing_->asleep, __ATOMIC_RELAXED);
    }

    void set_asleep(bool asleep) {
        __atomic_store_n(&incoming_->asleep, asleep, __ATOMIC_RELAXED);
        __atomic_thread_fence(__ATOMIC_SEQ_CST);
    }

private:
    static constexpr std::size_t kCapacity = (128 << 10) - 64;

    struct Box {
        sem_t full;
        alignas(32) std::uint64_t size;
        std::uint64_t asleep;
        alignas(64) std::uint8_t message[kCapacity];
    };
    static_assert(offsetof(Box, size) == 32 && sizeof(Box) == 128 << 10);

    SharedMemory memory_;
    Box *incoming_, *outgoing_;
};

}  // namespace stepwire
