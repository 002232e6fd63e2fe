// Which user has the other end of a TCP connection within this machine.
#pragma once

#include <Poco/Net/Socket.h>

#include <string>

namespace stepwire {

// Who the peer is, in words, if it is on this machine and is neither this user nor root. Only
// Linux can tell. The peer must have spoken, since a connection has no owner until it has been
// accepted. Throws LinkDown or Poco::Exception if the peer has gone.
std::string stranger(const Poco::Net::Socket& socket);

}  // namespace stepwire
