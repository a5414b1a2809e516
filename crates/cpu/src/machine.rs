//! What this machine, or the container that we run in, has to offer: cores and memory.

use std::collections::HashSet;
use std::fs::read_to_string;
use std::path::Path;
use std::thread::available_parallelism;

use dalsegno_plan::BackendError;
use memmap2::MmapMut;

use crate::Instructions;
use crate::pool::Pool;
use crate::weights::Order;

/// More threads than this is a slip of the keyboard.
const MAX_THREADS: usize = 1024;

/// The physical cores that this process may use, within its container's CPU limit.
pub fn cores() -> usize {
    let allowed = available_parallelism().map_or(1, usize::from);
    physical_cores(Path::new("/")).map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Starts so many threads, or one for each of the [`cores`].
pub fn threads(count: Option<usize>) -> Result<Pool, BackendError> {
    let count = count.unwrap_or_else(cores);
    if !(1..=MAX_THREADS).contains(&count) {
        return Err(BackendError::Device(format!("cannot run on {count} threads: use 1 to {MAX_THREADS}")));
    }
    Pool::new(count).map_err(|error| BackendError::Device(format!("cannot start {count} threads: {error}")))
}

/// The device, for people.
pub fn describe(instructions: Instructions, threads: usize) -> String {
    format!("CPU ({instructions}, {threads} thread{})", if threads == 1 { "" } else { "s" })
}

/// The order in which this processor reads weights fastest. Four streams keep Zen 3's memory busy. From one, Zen 5
/// multiplies a row about 5% faster, and eight rows 15%. The portable kernels never wait for memory: they weave so
/// that both orders are tested on every machine.
pub fn order(instructions: Instructions) -> Order {
    let weaves = instructions == Instructions::Portable || instructions == Instructions::Avx512Vnni && is_from_zen_5();
    if weaves { Order::Woven } else { Order::Apart }
}

fn is_from_zen_5() -> bool {
    // Of AMD's cores, it is the first to have both kinds of VNNI.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4a") {
        return is_x86_feature_detected!("avxvnni") && is_x86_feature_detected!("avx512vnni");
    }
    false
}

fn physical_cores(root: &Path) -> Option<usize> {
    let status = read_to_string(root.join("proc/self/status")).ok()?;
    let mut cores = HashSet::new();
    for range in field(&status, "Cpus_allowed_list:")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let siblings = |cpu: usize| root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(|cpu| read_to_string(siblings(cpu)).ok()));
    }
    (!cores.is_empty()).then_some(cores.len())
}

/// Bytes that can be allocated without swapping or passing a container's limit.
pub fn available_memory() -> usize {
    unused_memory(Path::new("/")).unwrap_or_else(|| installed_memory() / 4 * 3)
}

fn unused_memory(root: &Path) -> Option<usize> {
    let kilobytes: usize = field(&read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")?.parse().ok()?;
    let mut room = kilobytes.saturating_mul(1024);
    for line in read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (version, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (&CGROUP_V2, group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => (&CGROUP_V1, group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            room = room.min(version.room(&root.join(version.mount).join(group)).unwrap_or(usize::MAX));
        }
    }
    Some(room)
}

/// The names under which one version of control groups reports memory.
struct Cgroup {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Keys of `memory.stat` for file caches, which count as used but give way.
    caches: [&'static str; 2],
}

const CGROUP_V1: Cgroup = Cgroup {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    caches: ["total_active_file", "total_inactive_file"],
};
const CGROUP_V2: Cgroup = Cgroup {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    caches: ["active_file", "inactive_file"],
};

impl Cgroup {
    /// `None` if the group has no limit.
    fn room(&self, folder: &Path) -> Option<usize> {
        let number = |name| read_to_string(folder.join(name)).ok()?.trim().parse::<usize>().ok();
        let stat = read_to_string(folder.join("memory.stat")).unwrap_or_default();
        let cached: usize = self.caches.iter().filter_map(|key| field(&stat, key)?.parse::<usize>().ok()).sum();
        Some(number(self.limit)?.saturating_sub(number(self.usage).unwrap_or(0).saturating_sub(cached)))
    }
}

/// The word after `key`, on the line that starts with it.
pub fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().map(str::split_whitespace).find_map(|mut words| (words.next()? == key).then(|| words.next())?)
}

fn installed_memory() -> usize {
    // SAFETY: `sysconf` only reads settings.
    let (pages, size) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    usize::try_from(pages).map_or(usize::MAX, |pages| pages.saturating_mul(size as usize))
}

/// Zeroed memory that becomes resident as it is touched and goes back to the system when dropped.
pub fn map(bytes: usize) -> Result<MmapMut, BackendError> {
    let memory = MmapMut::map_anon(bytes)
        .map_err(|error| BackendError::Memory(format!("the system refused {} MiB: {error}", bytes >> 20)))?;
    // Huge pages are a matter of speed, and a system may have them turned off.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    Ok(memory)
}

/// The same for memory that is about to be written: one call costs less than a fault for each 4 KiB.
pub fn map_resident(bytes: usize) -> Result<MmapMut, BackendError> {
    let memory = map(bytes)?;
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::PopulateWrite);
    Ok(memory)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal:  99 kB\nMemAvailable:    8 kB\n");

    fn root(files: &[(&str, &str)]) -> TempDir {
        let root = TempDir::new().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn allowed_threads_of_one_core_count_once() {
        let root = root(&[
            ("proc/self/status", "Cpus_allowed:\tb\nCpus_allowed_list:\t0-1,3\n"),
            ("sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,3\n"),
            ("sys/devices/system/cpu/cpu1/topology/thread_siblings_list", "1,4\n"),
            ("sys/devices/system/cpu/cpu2/topology/thread_siblings_list", "2,5\n"),
            ("sys/devices/system/cpu/cpu3/topology/thread_siblings_list", "0,3\n"),
        ]);
        assert_eq!(physical_cores(root.path()), Some(2));
    }

    #[test]
    fn without_a_container_the_system_says_what_is_available() {
        assert_eq!(unused_memory(root(&[MEMINFO]).path()), Some(8192));
    }

    #[test]
    fn an_enclosing_groups_limit_applies_and_its_file_cache_gives_way() {
        let root = root(&[
            MEMINFO,
            ("proc/self/cgroup", "0::/pod/box\n"),
            ("sys/fs/cgroup/pod/box/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "5000\n"),
            ("sys/fs/cgroup/pod/memory.current", "4500\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 1500\ninactive_file 2000\nactive_file 1000\n"),
        ]);
        assert_eq!(unused_memory(root.path()), Some(3500));
    }

    #[test]
    fn a_first_version_limit_applies_when_only_its_own_group_is_mounted() {
        let root = root(&[
            MEMINFO,
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ]);
        assert_eq!(unused_memory(root.path()), Some(2000));
    }
}
