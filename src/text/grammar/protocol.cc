#include "text/grammar/protocol.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace winnow::grammar {

bool Channel::Send(std::string_view head, std::string_view payload) const {
  while (!head.empty() || !payload.empty()) {
    std::array<iovec, 2> parts = {
        {{const_cast<char*>(head.data()), head.size()}, {const_cast<char*>(payload.data()), payload.size()}}};
    const msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    const ssize_t sent = sendmsg(socket_, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno == EINTR) continue;
    if (sent < 0) return false;
    const size_t of_head = std::min<size_t>(sent, head.size());
    head.remove_prefix(of_head);
    payload.remove_prefix(sent - of_head);
  }
  return true;
}

bool Channel::Receive(void* data, size_t bytes) {
  buffer_.resize(size_t{64} << 10);
  for (size_t done = 0; done < bytes;) {
    if (!HasUnread()) {
      const ssize_t got = recv(socket_, buffer_.data(), buffer_.size(), 0);
      if (got < 0 && errno == EINTR) continue;
      if (got <= 0) return false;
      begin_ = 0;
      end_ = got;
    }
    const size_t count = std::min(bytes - done, end_ - begin_);
    std::copy_n(&buffer_[begin_], count, static_cast<char*>(data) + done);
    begin_ += count;
    done += count;
  }
  return true;
}

}  // namespace winnow::grammar
