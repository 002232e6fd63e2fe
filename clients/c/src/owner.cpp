#include "owner.hpp"

#include <unistd.h>

#include <cstdio>
#include <fstream>

#include "link.hpp"

namespace stepwire {

#ifdef __linux__
namespace {

// A user namespace shows all users for whom it has no id as one, which may also be ours.
bool stands_for_many(unsigned uid) {
    unsigned overflow = 65534;
    std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
    std::ifstream map("/proc/self/uid_map");
    if (uid != overflow || !map) return false;
    std::uint64_t inside, outside, count, mapped = 0;
    while (map >> inside >> outside >> count) mapped += count;
    return mapped < UINT32_MAX;
}

}  // namespace

std::string stranger(const Poco::Net::Socket& socket) {
    const Poco::Net::SocketAddress ours = socket.address(), theirs = socket.peerAddress();
    bool is_found = false;
    // Every socket with these two ports must pass, so its addresses need not be compared.
    for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) {
        std::ifstream table(path);
        for (std::string row; std::getline(table, row);) {
            unsigned local, remote, uid;
            unsigned long inode;
            if (std::sscanf(row.c_str(), "%*s %*[^:]:%x %*[^:]:%x %*s %*s %*s %*s %u %*s %lu",
                            &local, &remote, &uid, &inode) != 4 ||
                local != theirs.port() || remote != ours.port())
                continue;
            // A socket that no process holds may show as root's.
            if (!inode) throw LinkDown("the connection closed");
            if (stands_for_many(uid)) return "a user outside this user namespace";
            if (uid && uid != ::geteuid()) return "another user (uid " + std::to_string(uid) + ")";
            is_found = true;
        }
    }
    const Poco::Net::IPAddress host = socket.peerAddress().host();  // throws if it has ended
    const bool is_here = host.isLoopback() || host == ours.host();
    return is_here && !is_found ? "a user who cannot be looked up" : "";
}
#else
std::string stranger(const Poco::Net::Socket&) { return ""; }
#endif

}  // namespace stepwire
