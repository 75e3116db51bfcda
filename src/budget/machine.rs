//! How much memory this process may have.

use std::fs::read_to_string;
use std::path::Path;

/// The machine's memory, or the tightest limit of the process's cgroups if that is less.
pub fn available_memory() -> usize {
    // SAFETY: `sysconf` takes no pointers.
    let physical = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) * libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
    physical.min(cgroup_limit(&memberships, Path::new("/sys/fs/cgroup")).unwrap_or(usize::MAX))
}

/// Each line of `memberships` is `id:controllers:path`. Version 2 of cgroups names no controller.
fn cgroup_limit(memberships: &str, mount: &Path) -> Option<usize> {
    let groups = memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => Some((mount.to_owned(), group, "memory.max")),
        [_, "memory", group] => Some((mount.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    // A parent's limit binds too, and in a container only the top of the path is mounted.
    let files = groups.flat_map(|(root, group, file)| {
        Path::new(group.trim_start_matches('/')).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_cgroup_on_the_path_counts() {
        let mount = tempfile::tempdir().unwrap();
        let files = [("a/b/memory.max", "max\n"), ("a/memory.max", "700\n"), ("memory/memory.limit_in_bytes", "500\n")];
        for (file, limit) in files {
            let file = mount.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, limit).unwrap();
        }
        assert_eq!(cgroup_limit("0::/a/b\n", mount.path()), Some(700));
        assert_eq!(cgroup_limit("5:cpu:/a\n4:memory:/docker/1\n", mount.path()), Some(500));
        assert_eq!(cgroup_limit("0::/other\n", mount.path()), None);
    }
}
