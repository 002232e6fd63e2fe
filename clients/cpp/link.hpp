// Messages over a WebSocket: a length, then a msgpack map.
#pragma once

#include <Poco/Buffer.h>
#include <Poco/Net/HTTPClientSession.h>
#include <Poco/Net/HTTPRequest.h>
#include <Poco/Net/HTTPResponse.h>
#include <Poco/Net/NetException.h>
#include <Poco/Net/WebSocket.h>
#include <Poco/URI.h>

#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are sent as they lie in memory");

using json = nlohmann::json;
using Bytes = std::vector<std::uint8_t>;

// A msgpack bin with the bytes of an array or a vector.
template <class Numbers>
json bin(const Numbers& numbers) {
    const auto* first = reinterpret_cast<const std::uint8_t*>(numbers.data());
    return json::binary(Bytes(first, first + numbers.size() * sizeof numbers[0]));
}

// Every failure of the link is a Poco::Exception.
class Link {
    using WebSocket = Poco::Net::WebSocket;

public:
    explicit Link(const Poco::URI& address) : socket(open(address)) {
        socket.setNoDelay(true);
        // No timeout: a trainer may learn for minutes between two steps.
        socket.setReceiveTimeout(0);
        socket.setKeepAlive(true);
        socket.setMaxPayloadSize(1 << 28);
    }

    void send(const json& header) {
        Bytes message(sizeof(std::uint32_t));
        json::to_msgpack(header, message);
        const auto length = std::uint32_t(message.size() - sizeof(std::uint32_t));
        std::memcpy(message.data(), &length, sizeof length);
        try {
            socket.sendFrame(message.data(), int(message.size()), WebSocket::FRAME_BINARY);
        } catch (const Poco::IOException&) {
            // The server may have sent `stop` before it hung up, which receive() will find.
        }
    }

    json receive() {
        Poco::Buffer<char> message(0);
        // Poco hands over frames, not messages. A proxy may ping, or split a message.
        for (bool whole = false; !whole;) {
            Poco::Buffer<char> frame(0);
            int flags = 0;
            const int size = socket.receiveFrame(frame, flags);
            const int opcode = flags & WebSocket::FRAME_OP_BITMASK;
            if ((size <= 0 && flags == 0) || opcode == WebSocket::FRAME_OP_CLOSE) {
                throw Poco::Net::ConnectionResetException("the server hung up");
            } else if (opcode == WebSocket::FRAME_OP_PING) {
                const int pong = int(WebSocket::FRAME_FLAG_FIN) | WebSocket::FRAME_OP_PONG;
                socket.sendFrame(frame.begin(), size, pong);
            } else if (opcode != WebSocket::FRAME_OP_PONG) {
                message.append(frame);
                whole = flags & WebSocket::FRAME_FLAG_FIN;
            }
        }
        if (message.size() < sizeof(std::uint32_t)) throw Poco::ProtocolException("short message");
        // The server sends no raw buffers, so the header is all that follows the length.
        return json::from_msgpack(message.begin() + sizeof(std::uint32_t), message.end());
    }

private:
    static WebSocket open(const Poco::URI& address) {
        const std::string path = address.getPathAndQuery();
        Poco::Net::HTTPClientSession session(address.getHost(), address.getPort());
        Poco::Net::HTTPRequest request("GET", path.empty() ? "/" : path, "HTTP/1.1");
        request.set("Sec-WebSocket-Protocol", "stepwire.v1");
        Poco::Net::HTTPResponse response;
        return WebSocket(session, request, response);
    }

    WebSocket socket;
};
