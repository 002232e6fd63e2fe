#include "link.hpp"

#include <Poco/Ascii.h>
#include <Poco/Exception.h>
#include <Poco/URI.h>

#include "messages.hpp"

namespace stepwire {

Address::Address(const std::string& given) : text(printable(given)) {
    if (given.rfind("shm://", 0) == 0) {
        is_shm = true;
        host = given.substr(6);
        const auto allowed = [](char each) {
            return Poco::Ascii::isAlphaNumeric(each) || each == '.' || each == '_' || each == '-';
        };
        if (host.empty() || host.size() > 64 || !std::all_of(host.begin(), host.end(), allowed))
            throw std::invalid_argument("the name in " + text +
                                        " must be 1 to 64 letters, digits or . _ -");
        return;
    }
    try {
        const Poco::URI uri(given);
        host = uri.getHost();
        port = uri.getPort();
        path = uri.getPathAndQuery().empty() ? "/" : uri.getPathAndQuery();
        if (uri.getScheme() == "ws" && !host.empty() && uri.getUserInfo().empty()) return;
    } catch (const Poco::SyntaxException&) {
    }
    // What comes before an @ may be a password.
    const std::string shown = text.substr(text.rfind('@') + 1);
    throw std::invalid_argument("the C library cannot connect to '" + shown +
                                "'; use ws://HOST:PORT or shm://NAME");
}

std::unique_ptr<Link> dial(const Address& address, double keepalive) {
    if (!address.is_shm) return dial_websocket(address, keepalive);
#ifdef __linux__
    return dial_shm(address);
#else
    throw std::invalid_argument("shm:// needs Linux; use ws://127.0.0.1:PORT instead");
#endif
}

}  // namespace stepwire
