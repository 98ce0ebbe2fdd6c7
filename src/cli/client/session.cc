#include "cli/client/session.h"

#include <fmt/chrono.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <thread>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/flags/values.h"

namespace winnow {
namespace {

namespace fs = std::filesystem;
using Text = const std::string&;

// What follows the colon on the first line that starts with `label`, or null.
Json FindLabelled(const fs::path& path, std::string_view label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t value = line.find_first_not_of(": \t", label.size());
    if (line.starts_with(label) && value != std::string::npos) return line.substr(value);
  }
  return nullptr;
}

// From /proc, since opening a GPU would take memory from a server on the same machine.
Json DescribeHardware() {
  Json gpus = Json::array();
  std::error_code no_driver;
  for (const auto& gpu : fs::directory_iterator("/proc/driver/nvidia/gpus", no_driver)) {
    gpus.push_back(FindLabelled(gpu.path() / "information", "Model"));
  }
  return {{"cpu", FindLabelled("/proc/cpuinfo", "model name")},
          {"cores", std::thread::hardware_concurrency()},
          {"memory", FindLabelled("/proc/meminfo", "MemTotal")},
          {"gpus", gpus}};
}

Json CommandLine(const std::string& url) {
  Json words = Json::array();
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) {
    if (word.ends_with(url)) word.replace(word.size() - url.size(), url.size(), WithoutCredentials(url));
    words.push_back(word);
  }
  return words;
}

Json ReadMetadata(std::span<const std::string> items) {
  Json metadata = Json::object();
  for (const std::string& item : items) {
    const size_t equals = item.find('=');
    if (equals == std::string::npos) throw Error("--metadata takes KEY=VALUE, not '{}'", item);
    metadata[item.substr(0, equals)] = item.substr(equals + 1);
  }
  return metadata;
}

// The one called `name`, or else the first.
Json FindModel(const Exchange& list, const std::string& url, const std::string& name) {
  if (!list.error.empty()) throw Error("Cannot list the models at {}{}: {}", url, list.path, list.error);
  const Json models = ParseJsonObject(list.response, "The list of models");
  for (const JsonObject& model : JsonObject(models).Objects("data")) {
    if (name.empty() || model.Get<std::string>("id") == name) return model.json();
  }
  if (name.empty()) throw Error("{} lists no model", url);
  return {{"id", name}};
}

}  // namespace

Session::Session(std::string name) : name_(std::move(name)) {}
Session::~Session() = default;

void Session::Declare(const Flags& flags) {
  const Flags server = flags.Under("Server");
  server.Value("--base-url", "URL", "Without /v1. A key is read from $OPENAI_API_KEY",
               [this](Text value) { base_url_ = value; });
  server.Value("--host", "ADDRESS", "In place of that (127.0.0.1)", [this](Text value) { host_ = value; });
  server.Value("--port", "N", "(8000)", [this](Text value) { port_ = ParseInt(value, 1, 65535); });
  server.Value("--model", "NAME", "(the first that it lists)", [this](Text value) { model_ = value; });
  server.Value("--max-concurrency", "N", "Requests that are open at once (all)",
               [this](Text value) { max_concurrency_ = ParseCount(value); });
  server.Value("--extra-body", "JSON", "More fields for each request", [this](Text value) {
    ParseJsonObject(value, "the value");
    extra_body_ = value;
  });
  server.Value("--timeout", "SECONDS", fmt::format("A request fails after so long a silence ({})", timeout_),
               [this](Text value) { timeout_ = ParseInt(value, 1); });

  const Flags record = flags.Under("Record");
  record.Value("--result-dir", "FOLDER", "(the current one)", [this](Text value) { result_dir_ = value; });
  record.Value("--result-filename", "FILE", fmt::format("({}-DATE-TIME.json)", name_),
               [this](Text value) { result_file_ = value; });
  record.List("--metadata", "KEY=VALUE", "Notes to keep, such as a remote server's GPUs and flags", metadata_);
}

void Session::Open() {
  const Json metadata = ReadMetadata(metadata_);
  const std::tm now = fmt::gmtime(std::time(nullptr));
  if (result_file_.empty()) result_file_ = fmt::format("{}-{:%Y%m%d-%H%M%S}.json", name_, now);
  result_file_ = result_dir_ / result_file_;
  const fs::path folder = absolute(result_file_).parent_path();
  std::error_code seen_next;
  create_directories(folder, seen_next);
  if (!is_directory(folder) || access(folder.c_str(), W_OK) != 0 || is_directory(result_file_)) {
    throw Error("Cannot write the results to {}", result_file_.string());
  }

  const std::string given_url = base_url_.value_or(fmt::format("http://{}:{}", host_, port_));
  const std::string url = WithoutCredentials(BaseUrl(given_url));
  client_.emplace(BaseUrl(given_url), Variable("OPENAI_API_KEY"), timeout_);
  const Json model = FindModel(client_->Get("/v1/models"), url, model_);
  model_ = JsonObject(model).Get<std::string>("id");
  root_ = JsonObject(model).Find<std::string>("root").value_or(model_);
  speaks_vllm_ = client_->Get("/metrics").response.find("\nvllm:") != std::string::npos;
  const Json version = ParseJsonObjectOrEmpty(client_->Get("/version").response).value("version", Json());
  record_ = std::make_unique<Json>(Json{{"command", CommandLine(given_url)},
                                        {"date", fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", now)},
                                        {"client_version", WINNOW_VERSION},
                                        {"client_hardware", DescribeHardware()},
                                        {"server", {{"url", url}, {"version", version}, {"model", model}}},
                                        {"metadata", metadata}});
}

Exchange Session::Request(bool chat, const std::string& prompt, Json fields) const {
  fields["model"] = model_;
  if (chat) {
    fields["messages"].push_back({{"role", "user"}, {"content", prompt}});
  } else {
    fields["prompt"] = prompt;
  }
  fields.update(ParseJsonObject(extra_body_, "--extra-body"));
  return {.path = chat ? "/v1/chat/completions" : "/v1/completions", .request = DumpJson(fields)};
}

std::optional<Acceptance> Session::Send(std::span<Exchange> batch, const std::string& verb) const {
  const auto scrape = [&] { return speaks_vllm_ ? Acceptance::Read(client_->Get("/metrics").response) : Acceptance{}; };
  const Acceptance before = scrape();
  Progress progress(verb, {{0, batch.size()}}, Progress::Unit::kCount);
  client_->Send(batch, max_concurrency_.value_or(batch.size()), [&](size_t ended) { progress.Set(0, ended); });
  if (std::ranges::none_of(batch, &std::string::empty, &Exchange::error)) {
    throw Error("Every request failed. The first: {}", batch.front().error);
  }
  return scrape().Since(before);
}

void Session::Save(const Json& results) const {
  Json record = *record_;
  record.update(results);
  WriteTextFile(result_file_, DumpJson(record) + '\n');
  LogInfo("Saved {}", result_file_.string());
}

void ReadJsonLines(const fs::path& path, const std::function<void(const JsonObject&)>& read) {
  const std::string text = ReadPythonJson(path);
  int number = 0;
  for (const std::string_view line : SplitList(text, '\n')) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    try {
      const Json row = ParseJsonObject(line, "it");
      read(JsonObject(row));
    } catch (const Error& error) {
      throw Error("{}, line {}: {}", path.string(), number, error.what());
    }
  }
}

void AddAcceptance(const std::optional<Acceptance>& acceptance, Json& figures) {
  if (!acceptance) return;
  figures["spec_decode_acceptance_rate"] = 100 * acceptance->Rate();
  figures["spec_decode_acceptance_length"] = acceptance->Length();
  for (size_t i = 0; i < acceptance->accepted_by_position.size(); ++i) {
    figures[fmt::format("spec_decode_position_{}_rate", i)] =
        100 * acceptance->accepted_by_position[i] / acceptance->rounds;
  }
}

}  // namespace winnow
