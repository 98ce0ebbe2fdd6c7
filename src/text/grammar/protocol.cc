#include "text/grammar/protocol.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace winnow::grammar {

bool Send(int socket, std::string_view head, std::string_view payload) {
  while (!head.empty() || !payload.empty()) {
    std::array<iovec, 2> parts = {
        {{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(payload.data()), payload.size()}}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    const size_t of_head = std::min<size_t>(sent, head.size());
    head.remove_prefix(of_head);
    payload.remove_prefix(sent - of_head);
  }
  return true;
}

bool Receive(int socket, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got = recv(socket, static_cast<char*>(data) + done, bytes - done, MSG_WAITALL);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

}  // namespace winnow::grammar
