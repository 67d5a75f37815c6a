#include "base/proc_files.h"

#include <map>
#include <string>

#include "support/support.h"

namespace pd {
namespace {

// `files` are under /sys/fs/cgroup.
CgroupLimits limits_with(const std::string& membership,
                         const std::map<std::string, std::string>& files) {
  const test::TempDir root;
  const auto write = [&](const std::string& name, const std::string& text) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    root.write(name, text + "\n");
  };
  write("proc/self/cgroup", membership);
  for (const auto& [name, text] : files) write("sys/fs/cgroup/" + name, text);
  return cgroup_limits(root.path());
}

TEST(Cgroups, AnAncestorMaySetTheLimit) {
  const CgroupLimits limits =
      limits_with("0::/user/job", {{"user/cpu.max", "250000 100000"},
                                   {"user/job/cpu.max", "max 100000"},
                                   {"user/memory.max", "max"},
                                   {"user/job/memory.max", "1000"},
                                   {"user/job/memory.stat", "anon_thp 7\nanon 300\nfile 600"},
                                   {"other/cpu.max", "1000 100000"}});
  EXPECT_EQ(limits.cores, 3);
  EXPECT_EQ(limits.free_bytes, 700);
}

TEST(Cgroups, Version1HasATreeForEachController) {
  const CgroupLimits limits = limits_with("4:memory:/b\n3:cpuset:/c\n2:cpuacct,cpu:/a\n0::/",
                                          {{"cpu/cpu.cfs_quota_us", "-1"},
                                           {"cpu/cpu.cfs_period_us", "100000"},
                                           {"cpu/a/cpu.cfs_quota_us", "100000"},
                                           {"cpu/a/cpu.cfs_period_us", "50000"},
                                           {"memory/memory.limit_in_bytes", "9223372036854771712"},
                                           {"memory/b/memory.limit_in_bytes", "1000"},
                                           {"memory/b/memory.stat", "rss 100\ntotal_rss 400"}});
  EXPECT_EQ(limits.cores, 2);
  EXPECT_EQ(limits.free_bytes, 600);
}

TEST(Cgroups, AContainerSeesItsOwnGroupAtTheTop) {
  EXPECT_EQ(limits_with("0::/", {{"cpu.max", "50000 100000"}}).cores, 1);
  EXPECT_EQ(limits_with("2:cpu,cpuacct:/docker/1f",
                        {{"cpu/cpu.cfs_quota_us", "400000"}, {"cpu/cpu.cfs_period_us", "100000"}})
                .cores,
            4);
}

TEST(Cgroups, NoFilesMeanNoLimits) {
  const CgroupLimits limits = limits_with("", {});
  EXPECT_EQ(limits.cores, CgroupLimits::kNone);
  EXPECT_EQ(limits.free_bytes, CgroupLimits::kNone);
}

}  // namespace
}  // namespace pd
