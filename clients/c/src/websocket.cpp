// ws://, on POCO's WebSocket.

#include <Poco/Buffer.h>
#include <Poco/Net/HTTPClientSession.h>
#include <Poco/Net/HTTPRequest.h>
#include <Poco/Net/HTTPResponse.h>
#include <Poco/Net/NetException.h>
#include <Poco/Net/WebSocket.h>
#include <poll.h>
#include <signal.h>

#include <cmath>

#include "link.hpp"
#include "owner.hpp"

namespace stepwire {
namespace {

using Poco::Net::WebSocket;

constexpr int kSilentPeriods = 5;
constexpr char kSubprotocol[] = "stepwire.v1";

Poco::Timespan timespan(double seconds) { return Poco::Timespan::TimeDiff(seconds * 1e6); }

// On Linux, POCO's writes to a closed socket raise SIGPIPE, and how the process handles that is not
// a library's to change. So this holds the signal back in one thread, and discards it.
class NoSigpipe {
#ifdef __linux__
public:
    NoSigpipe() {
        sigemptyset(&pipe_);
        sigaddset(&pipe_, SIGPIPE);
        pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
    }

    ~NoSigpipe() {
        if (sigismember(&before_, SIGPIPE)) return;
        const timespec no_wait{};
        sigtimedwait(&pipe_, nullptr, &no_wait);
        pthread_sigmask(SIG_SETMASK, &before_, nullptr);
    }

private:
    sigset_t pipe_, before_;
#endif
};

// It owns the socket, the fragments of the next message, and the count of unanswered pings.
class WebSocketLink final : public Link {
public:
    WebSocketLink(const WebSocket& socket, double keepalive)
        : socket_(socket), keepalive_(keepalive), next_ping_(now() + keepalive) {
        socket_.setNoDelay(true);
        // These bound only the wait for the rest of a frame that has begun.
        socket_.setReceiveTimeout(timespan(keepalive * kSilentPeriods));
        socket_.setSendTimeout(timespan(keepalive * kSilentPeriods));
    }

    void send(const Bytes& message) override {
        send_frame(message.data(), message.size(), WebSocket::FRAME_OP_BINARY);
    }

    bool receive(Bytes& message, double deadline, bool) override try {
        do {
            if (!is_readable(seconds_until(std::min(deadline, next_ping_), keepalive_))) {
                if (now() >= next_ping_) ping();
            } else if (read_frame()) {
                message.swap(fragments_);
                fragments_.clear();
                return true;
            }
        } while (now() < deadline);
        return false;
    } catch (const Poco::Net::WebSocketException& error) {
        if (error.code() == WebSocket::WS_ERR_PAYLOAD_TOO_BIG) check_size(limit + 1);
        throw LinkDown(error.displayText());
    } catch (const Poco::Exception& error) {
        throw LinkDown(error.displayText());
    }

    std::string stranger() override try {
        return stepwire::stranger(socket_);
    } catch (const Poco::Exception& error) {
        throw LinkDown(error.displayText());
    }

private:
    bool is_readable(double seconds) {
        pollfd watched{socket_.impl()->sockfd(), POLLIN, 0};
        return ::poll(&watched, 1, int(std::ceil(seconds * 1000))) > 0;
    }

    void send_frame(const void* data, std::size_t size, int opcode) {
        [[maybe_unused]] const NoSigpipe guard;
        try {
            socket_.sendFrame(data, int(size), int(WebSocket::FRAME_FLAG_FIN) | opcode);
        } catch (const Poco::Exception&) {
            // Nothing can follow half a frame. Reading reports the loss.
            ::shutdown(socket_.impl()->sockfd(), SHUT_RDWR);
        }
    }

    // Periods are counted, not timed, so that a pause of our own is not the server's silence.
    void ping() {
        if (++silent_periods_ > kSilentPeriods) throw LinkDown("the server has gone silent");
        next_ping_ = now() + keepalive_;
        send_frame("", 0, WebSocket::FRAME_OP_PING);
    }

    // Returns whether it ended a message. A proxy may ping, or split a message.
    bool read_frame() {
        Poco::Buffer<char> frame(0);
        int flags = 0;
        socket_.setMaxPayloadSize(int(limit));
        const int size = socket_.receiveFrame(frame, flags);
        const int opcode = flags & WebSocket::FRAME_OP_BITMASK;
        if (size < 0 || (size == 0 && flags == 0) || opcode == WebSocket::FRAME_OP_CLOSE)
            throw LinkDown("the connection closed");
        silent_periods_ = 0;
        if (opcode == WebSocket::FRAME_OP_PING)
            send_frame(frame.begin(), frame.size(), WebSocket::FRAME_OP_PONG);
        if (opcode == WebSocket::FRAME_OP_PING || opcode == WebSocket::FRAME_OP_PONG) return false;
        check_size(fragments_.size() + frame.size());
        append(fragments_, frame.begin(), frame.size());
        return flags & WebSocket::FRAME_FLAG_FIN;
    }

    WebSocket socket_;
    Bytes fragments_;
    const double keepalive_;
    double next_ping_;
    int silent_periods_ = 0;
};

}  // namespace

std::unique_ptr<Link> dial_websocket(const Address& address, double keepalive) try {
    [[maybe_unused]] const NoSigpipe guard;
    Poco::Net::HTTPClientSession session(address.host, address.port);
    const Poco::Timespan patience = timespan(kHandshakeTimeout);
    session.setTimeout(timespan(std::clamp(keepalive, 1.0, kHandshakeTimeout)), patience, patience);
    Poco::Net::HTTPRequest request("GET", address.path, "HTTP/1.1");
    request.set("Sec-WebSocket-Protocol", kSubprotocol);
    Poco::Net::HTTPResponse response;
    const WebSocket socket(session, request, response);
    if (response.get("Sec-WebSocket-Protocol", "") != kSubprotocol)
        throw ProtocolError("it is a WebSocket server, but not stepwire's");
    return std::make_unique<WebSocketLink>(socket, keepalive);
} catch (const Poco::Exception& error) {
    throw LinkDown(error.displayText());  // perhaps from a proxy whose server is not up yet
}

}  // namespace stepwire
