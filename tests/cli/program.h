#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"
#include "support/support.h"

namespace pd {

using Words = std::vector<std::string>;

inline Words operator+(Words a, const Words& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

inline std::string text_of(const std::vector<int>& ids) { return {ids.begin(), ids.end()}; }

// The program itself, through its arguments, output and exit status.
class Cli : public testing::Test {
 protected:
  struct Done {
    int status = -1;
    std::string out;
    std::string err;
  };

  // 256 tokens, so that each is a byte.
  Cli() {
    dir.write("model/config.json", read_file(test::fixture("families/wide/config.json")));
    dir.write("model/generation_config.json", R"({"do_sample": false})");
  }

  Done spawn(Words words, const std::string& input = "") const {
    const std::array files = {dir.write("in", input), dir.write("out", ""), dir.write("err", "")};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int fd = 0; fd < 3; ++fd)
      posix_spawn_file_actions_addopen(&actions, fd, files[fd].c_str(), O_RDWR, 0);
    words.insert(words.begin(), PD_ENGINE);
    Words variables = environment + Words{"HF_HUB_OFFLINE=1",
                                          "CUDA_VISIBLE_DEVICES=", "HOME=" + dir.path().string()};
    const auto pointers = [](Words& strings) {
      std::vector<char*> all(strings.size() + 1);
      std::ranges::transform(strings, all.begin(), [](std::string& text) { return text.data(); });
      return all;
    };
    const std::vector<char*> argv = pointers(words);
    const std::vector<char*> env = pointers(variables);
    pid_t child = 0;
    int status = -1;
    if (posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), env.data()) == 0)
      waitpid(child, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(files[1]), read_file(files[2])};
  }

  Words command(const std::string& name) const {
    return {name, dir.path() / "model", "--random-weights"};
  }

  Json json(const std::string& name, const Words& words, const std::string& input = "") const {
    const Done done = spawn(command(name) + words + Words{"--json"}, input);
    EXPECT_EQ(done.status, 0) << done.err;
    return Json::parse(done.out);
  }

  void expect_error(const Words& words, int status, const std::string& cause,
                    const std::string& input = "") const {
    const Done done = spawn(words, input);
    EXPECT_EQ(done.status, status) << done.err;
    EXPECT_EQ(done.out, "");
    EXPECT_THAT(done.err, testing::HasSubstr(cause));
    EXPECT_EQ(std::ranges::count(done.err, '\n'), 1) << done.err;
  }

  std::string chat_template() const {
    return dir.write("t.jinja",
                     "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:");
  }

  const Words split = {"--prefill", "cpu:0", "--decode", "cpu:1"};
  test::TempDir dir;
  Words environment;
};

}  // namespace pd
