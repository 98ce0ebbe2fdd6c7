#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "base/curl.h"
#include "base/json.h"

namespace winnow {

// Gets answers from a running server. Its methods throw Error.
class RemoteChat {
 public:
  // Checks that the server answers. Without a `model`, it takes the first that is listed. Without an `api_key`, it
  // sends $OPENAI_API_KEY, but only to a server that wants a key: that one is often meant for another.
  RemoteChat(const std::string& url, const std::optional<std::string>& api_key, std::string model);

  const std::string& model() const { return model_; }
  std::string ShownUrl() const;  // Without a user and password.

  // As Console::Reply, for a chat completion's fields.
  std::string Reply(Json request, const std::atomic<bool>& stop);

 private:
  // Gives `sink` the body, unless the status is an error's.
  void Perform(const CurlRequest::Sink& sink, const std::atomic<bool>& stop);

  std::string url_;
  std::string model_;
  std::optional<std::string> unsent_key_;
  CurlPtr<curl_slist, curl_slist_free_all> headers_;
  CurlRequest curl_;
};

}  // namespace winnow
