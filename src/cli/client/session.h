#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "cli/client/acceptance.h"
#include "cli/client/http_client.h"
#include "cli/command.h"

namespace winnow {

// What the commands that measure a server share: finding it, loading it, and keeping a record of the run.
// Its methods throw Error.
class Session {
 public:
  // `name` starts the name of the record's file.
  explicit Session(std::string name);
  ~Session();

  void Declare(const Flags& flags);
  // Checks that the server answers and that the record can be written.
  void Open();

  // Where the served model came from: a folder or a hub id, if the server says.
  const std::string& root() const { return root_; }
  // Whether it has vLLM's metrics, and so vLLM's extensions.
  bool speaks_vllm() const { return speaks_vllm_; }
  const std::string& extra_body() const { return extra_body_; }
  std::optional<int> max_concurrency() const { return max_concurrency_; }

  // A request for `prompt`, which in chat is one user message. --extra-body is laid over `fields`.
  Exchange Request(bool chat, const std::string& prompt, Json fields) const;
  // Shows its progress, and returns how the server's drafts fared meanwhile. Throws if every request fails.
  std::optional<Acceptance> Send(std::span<Exchange> batch, const std::string& verb) const;

  // Writes the command, the hardware and the server, and then `results`.
  void Save(const Json& results) const;

 private:
  std::string name_;
  std::optional<std::string> base_url_;
  std::string host_ = "127.0.0.1";
  int port_ = 8000;
  std::string model_;
  std::optional<int> max_concurrency_;
  int timeout_ = 3600;
  std::string extra_body_ = "{}";
  std::vector<std::string> metadata_;
  std::filesystem::path result_dir_;
  std::filesystem::path result_file_;

  std::optional<HttpClient> client_;
  std::unique_ptr<Json> record_;
  std::string root_;
  bool speaks_vllm_ = false;
};

// Gives `read` the object on each line that is not blank. Throws Error, with the line's number.
void ReadJsonLines(const std::filesystem::path& path, const std::function<void(const JsonObject&)>& read);

// Sets vLLM's figures of acceptance, with rates in percent.
void AddAcceptance(const std::optional<Acceptance>& acceptance, Json& figures);

}  // namespace winnow
