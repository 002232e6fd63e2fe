// shm://: a Unix socket, the memory for batches, and a mailbox.

#include <poll.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cmath>
#include <optional>

#include "link.hpp"
#include "mailbox.hpp"

namespace stepwire {
namespace {

constexpr double kLongestSpin = 0.005;
constexpr int kLooksAtMail = 16;  // for each look at the socket
constexpr int kLongestRest = 512;
// The server can miss a flag that is set as it sends, so a sleeper looks again this much later.
constexpr double kSecondLook = 0.01;
constexpr double kLongestSleep = 60;

LinkDown system_failure() { return LinkDown(std::generic_category().message(errno)); }

// It owns the socket, the bytes that have come by it, and the shared memory.
class ShmLink final : public Link {
public:
    ShmLink(Descriptor socket, pid_t server, std::vector<Descriptor> files)
        : socket_(std::move(socket)),
          server_(int(::syscall(SYS_pidfd_open, server, 0))),
          batches_(std::move(files[0])) {
        if (files.size() > 1) mailbox_.emplace(std::move(files[1]));
        if (mailbox_ && !mailbox_->fits()) mailbox_.reset();  // the socket will do
    }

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

    void post(const Bytes& message) override {
        if (!mailbox_ || !mailbox_->put(message)) send(message);
        else if (mailbox_->server_sleeps()) send({});
    }

    bool receive(Bytes& message, double deadline, bool spin) override {
        if (now() >= deadline) return look(message);
        return (spin && stay_awake(message, deadline)) || sleep(message, deadline);
    }

    std::uint8_t* shared_memory(std::uint64_t offset, std::size_t size) override {
        return batches_.span(offset, size);
    }

private:
    // A fork of the trainer keeps the socket open after its death, so its process is watched too.
    void wait_for(short event, double seconds) {
        pollfd watched[] = {{socket_.get(), event, 0}, {server_.get(), POLLIN, 0}};
        ::poll(watched, 2, int(std::ceil(seconds * 1000)));
        server_has_ended_ |= watched[1].revents != 0;
    }

    bool take_mail(Bytes& message) { return mailbox_ && mailbox_->take(message); }

    // Mail is older than whatever has come by the socket, the end of the connection too.
    bool look(Bytes& message) {
        if (take_mail(message)) return true;
        const bool is_open = read_socket();
        if (take_mail(message) || cut_message(message)) return true;
        if (!is_open) throw LinkDown("the connection closed");
        if (server_has_ended_) throw LinkDown("the trainer's process has ended");
        return false;
    }

    // Takes what has come. Returns false at the end of the connection.
    bool read_socket() {
        std::uint8_t buffer[16 << 10];
        while (unread_.size() < limit + sizeof buffer) {
            const ssize_t got = ::recv(socket_.get(), buffer, sizeof buffer, MSG_DONTWAIT);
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

    // A wait that outlasts the spin has wasted it. Each such wait doubles the number of the next
    // ones that go straight to sleep.
    bool stay_awake(Bytes& message, double deadline) {
        if (rest_ > 0) return --rest_, false;
        const double until = now() + kLongestSpin;
        bool found = false;
        for (int looks = 1; !found && now() < std::min(until, deadline); ++looks) {
            found = mailbox_ && looks % kLooksAtMail ? take_mail(message) : look(message);
            if (!found) ::sched_yield();
        }
        if (now() < until) next_rest_ = next_rest_ * 15 / 16;
        else rest_ = std::exchange(next_rest_, std::min(2 * next_rest_ + 1, kLongestRest));
        return found;
    }

    bool sleep(Bytes& message, double deadline) {
        if (mailbox_) mailbox_->set_asleep(true);
        bool found = look(message);
        for (double nap = kSecondLook; !found && now() < deadline; nap = kLongestSleep) {
            wait_for(POLLIN, seconds_until(deadline, nap));
            found = look(message);
        }
        if (mailbox_) mailbox_->set_asleep(false);
        return found;
    }

    Descriptor socket_;
    Descriptor server_;  // -1 if its process is in a namespace that this one cannot see
    bool server_has_ended_ = false;
    SharedMemory batches_;
    std::optional<Mailbox> mailbox_;
    Bytes unread_;
    int rest_ = 0, next_rest_ = 0;  // in waits
};

std::vector<Descriptor> receive_descriptors(int socket) {
    char byte;
    iovec data{&byte, 1};
    alignas(cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))];
    msghdr message{};
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    message.msg_control = control;
    message.msg_controllen = sizeof control;
    if (::recvmsg(socket, &message, MSG_CMSG_CLOEXEC) < 0) throw system_failure();
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    std::vector<Descriptor> files;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS)
        for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int))
            files.emplace_back(load<int>(CMSG_DATA(header) + at));
    if (files.empty()) throw LinkDown("the connection closed");
    return files;
}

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
    std::vector<Descriptor> files = receive_descriptors(socket.get());
    return std::make_unique<ShmLink>(std::move(socket), peer.pid, std::move(files));
}

}  // namespace stepwire
