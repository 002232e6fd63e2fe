// shm://: a Unix socket that can pass descriptors, and the memory for batches.

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cmath>
#include <deque>

#include "link.hpp"
#include "table.hpp"

namespace stepwire {
namespace {

constexpr int kLooks = 400;  // about 0.2 ms of its own time
constexpr int kLooksAtTheTable = 4;  // for each look at the socket
// A busy process that is given the core keeps it for longer than this.
constexpr double kLongestSpin = 0.001;
// After a spin that was in vain, it only sleeps for up to so many times as long as that one took.
constexpr double kMostRestFactor = 256, kLongestRest = 2;
constexpr double kLongestSleep = 60;

LinkDown system_failure() { return LinkDown(std::generic_category().message(errno)); }

ssize_t receive_with_files(int socket, iovec data, int flags, std::vector<Descriptor>& files) {
    alignas(cmsghdr) char control[CMSG_SPACE(3 * sizeof(int))];
    msghdr message{};
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    const ssize_t got = ::recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC);
    const cmsghdr* header = got < 0 ? nullptr : CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
        for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int))
            files.emplace_back(load<int>(CMSG_DATA(header) + at));
    return got;
}

// It owns the socket, the bytes that have come by it, and the shared memory.
class ShmLink final : public Link {
public:
    ShmLink(Descriptor socket, pid_t server, std::vector<Descriptor> files)
        : socket_(std::move(socket)),
          server_(int(::syscall(SYS_pidfd_open, server, 0))),
          batches_(std::move(files[0])) {}

    void send(const Bytes& message) override {
        Bytes framed;
        append_number(framed, std::uint32_t(message.size()));
        append(framed, message);
        for (std::size_t done = 0; done < framed.size();) {
            const ssize_t sent = ::send(socket_.get(), framed.data() + done, framed.size() - done,
                                        MSG_NOSIGNAL | MSG_DONTWAIT);
            if (sent >= 0) done += std::size_t(sent);
            else if (errno != EAGAIN || server_has_ended_) return;
            else wait_for(POLLOUT, kLongestSleep);
        }
    }

    bool receive(Bytes& message, double deadline, bool spin) override {
        message.clear();
        if (now() >= deadline) return look(message);
        if (spin && stay_awake(message, deadline)) return !message.empty();
        return sleep(message, deadline);
    }

    std::vector<Descriptor> take_files() override {
        if (files_.empty()) return {};
        std::vector<Descriptor> oldest = std::move(files_.front());
        files_.pop_front();
        return oldest;
    }

    std::uint8_t* shared_memory(std::uint64_t offset, std::size_t size) override {
        return batches_.span(offset, size);
    }

private:
    // A fork of the trainer keeps the socket open after its death, so its process is watched too.
    void wait_for(short event, double seconds) {
        const int bell = table && event == POLLIN ? table->bell() : -1;
        pollfd watched[] = {{socket_.get(), event, 0}, {server_.get(), POLLIN, 0}, {bell, POLLIN, 0}};
        ::poll(watched, 3, int(std::ceil(seconds * 1000)));
        server_has_ended_ |= watched[1].revents != 0;
        if (watched[2].revents) table->hear_bell();
    }

    bool is_asked() const { return table && table->is_asked(); }

    bool look(Bytes& message) {
        const bool is_open = read_socket();
        if (cut_message(message)) return true;
        if (!is_open) throw LinkDown("the connection closed");
        if (server_has_ended_) throw LinkDown("the trainer's process has ended");
        return false;
    }

    // Takes what has come. Returns false at the end of the connection.
    bool read_socket() {
        std::uint8_t buffer[16 << 10];
        while (unread_.size() < limit + sizeof buffer) {
            std::vector<Descriptor> files;
            const ssize_t got = receive_with_files(socket_.get(), {buffer, sizeof buffer},
                                                   MSG_DONTWAIT, files);
            if (!files.empty()) files_.push_back(std::move(files));
            if (got <= 0) return got < 0 && errno == EAGAIN;
            append(unread_, buffer, std::size_t(got));
            if (std::size_t(got) < sizeof buffer) break;
        }
        return true;
    }

    bool cut_message(Bytes& message) {
        auto start = unread_.begin();
        message.clear();
        while (message.empty() && unread_.end() - start >= 4) {  // an empty one only wakes us
            const auto size = load<std::uint32_t>(&*start);
            check_size(size);
            if (std::size_t(unread_.end() - start) - 4 < size) break;
            message.assign(start + 4, start + 4 + size);
            start += 4 + size;
        }
        unread_.erase(unread_.begin(), start);
        return !message.empty();
    }

    // Returns whether a message or a request in the table has come. A spin that outlasts its moment
    // has wasted it, or has lost the core to a busy process. Each such spin makes the rest after
    // the next one longer.
    bool stay_awake(Bytes& message, double deadline) {
        const double began = now(), until = std::min(began + kLongestSpin, deadline);
        if (began < rest_until_) return false;
        bool found = false;
        for (int looks = 1; !found && looks <= kLooks && now() < until; ++looks) {
            found = is_asked() || ((!table || looks % kLooksAtTheTable == 0) && look(message));
            if (!found) ::sched_yield();
        }
        const double spent = now() - began;
        if (found && spent < kLongestSpin) {
            rest_factor_ *= 0.98;
        } else {
            rest_until_ = now() + std::min(rest_factor_ * spent, kLongestRest);
            rest_factor_ = std::min(2 * rest_factor_ + 1, kMostRestFactor);
        }
        return found;
    }

    bool sleep(Bytes& message, double deadline) {
        if (table) table->set_asleep(true);
        bool found = false;
        while (!is_asked() && !(found = look(message)) && now() < deadline)
            wait_for(POLLIN, seconds_until(deadline, kLongestSleep));
        if (table) table->set_asleep(false);
        return found;
    }

    Descriptor socket_;
    Descriptor server_;  // -1 if its process is in a namespace that this one cannot see
    bool server_has_ended_ = false;
    SharedMemory batches_;
    std::deque<std::vector<Descriptor>> files_;
    Bytes unread_;
    double rest_until_ = 0, rest_factor_ = 0;
};

}  // namespace

std::unique_ptr<Link> dial_shm(const Address& address) {
    const std::string name = "stepwire/" + std::to_string(::geteuid()) + "/" + address.host;
    sockaddr_un where{AF_UNIX, {}};
    name.copy(where.sun_path + 1, sizeof where.sun_path - 1);  // abstract, after a zero byte
    const auto where_size = socklen_t(offsetof(sockaddr_un, sun_path) + 1 + name.size());

    Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval patience{time_t(kHandshakeTimeout), 0};
    ucred peer{};
    socklen_t peer_size = sizeof peer;
    if (socket.get() < 0 ||
        ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) ||
        ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) ||
        ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&where), where_size) ||
        ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &peer_size))
        throw system_failure();
    if (peer.uid != ::geteuid())
        throw std::runtime_error(address.text + " belongs to another user; choose another name");
    char byte;
    std::vector<Descriptor> files;
    if (receive_with_files(socket.get(), {&byte, 1}, 0, files) < 0) throw system_failure();
    if (files.empty()) throw LinkDown("the connection closed");
    return std::make_unique<ShmLink>(std::move(socket), peer.pid, std::move(files));
}

}  // namespace stepwire
