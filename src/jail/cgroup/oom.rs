//! Has the host's kernel kill a throwaway process for lack of memory, in a sandbox's cgroup.
//!
//! Engines report `OOMKilled` only when the host's kernel counts such a kill there. The caller's
//! root directory is the cgroup's folder in the memory hierarchy.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::FlockOperation;

use super::group;

const PARKING: &str = "/agentvm-parked";
const VICTIM: &str = "/agentvm-oom";
/// On cgroup v1, what the victim may allocate. It must outgrow the sandbox's other processes.
const ROOM: u64 = 16 << 20;
const STEP: usize = 1 << 20;
/// A victim that gets this far is under no limit of ours.
const MAX_STEPS: usize = 256;
const VICTIM_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to move processes again, when some have forked or are still exiting.
const MOVE_TRIES: usize = 100;

/// Causes out-of-memory kills in the cgroup that this process is in.
pub struct OomKiller {
    /// Our `oom_score_adj`, which a victim inherits.
    score: File,
    usual_score: Vec<u8>,
}

impl OomKiller {
    /// To be called while `/proc` is in sight.
    pub fn open() -> io::Result<Self> {
        let path = "/proc/self/oom_score_adj";
        Ok(Self { score: File::options().write(true).open(path)?, usual_score: fs::read(path)? })
    }

    pub fn descriptor(&self) -> std::os::fd::RawFd {
        std::os::fd::AsRawFd::as_raw_fd(&self.score)
    }

    /// For cgroup v2, which counts a kill in a cgroup below ours as ours too. No other process is
    /// at risk, since the victim is alone in that one.
    ///
    /// A cgroup with processes cannot give its children a memory limit, and engines find the cgroup
    /// by the monitor's place in it. So the sandbox moves one level down, and then back.
    pub fn kill_below(&self) -> Result<()> {
        let (root, parking) = (Path::new("/"), Path::new(PARKING));
        // `Spawner::fork` waits for this, since nothing can enter meanwhile.
        let lock = File::open(root)?;
        rustix::fs::flock(&lock, FlockOperation::LockExclusive)?;
        let killed = (|| {
            make(PARKING)?;
            make(VICTIM)?;
            move_all(root, parking, || fs::write("/cgroup.subtree_control", "+memory"))?;
            fs::write(format!("{VICTIM}/memory.max"), "0")?;
            // A host without swap accounting lacks the file.
            let _ = fs::write(format!("{VICTIM}/memory.swap.max"), "0");
            self.sacrifice(|| fs::write(format!("{VICTIM}/cgroup.procs"), "0"))
        })();
        let _ = fs::remove_dir(VICTIM);
        fs::write("/cgroup.subtree_control", "-memory")?;
        move_all(parking, root, || fs::remove_dir(parking))?;
        killed
    }

    /// For cgroup v1, which tells engines only of the cgroup's own limit. Any process in it may be
    /// the one to die, so the machine must have ended. The limit is lowered first, so that a cgroup
    /// above ours, such as a pod's, does not fill and lose a neighbour's VM.
    pub fn kill_within(&self) -> Result<()> {
        let files = ["/memory.limit_in_bytes", "/memory.swappiness"];
        let [limit, swappiness] = files.map(fs::read);
        let before = [limit?, swappiness?];
        let used: u64 = fs::read_to_string("/memory.usage_in_bytes")?.trim().parse()?;
        fs::write(files[0], used.saturating_add(ROOM).to_string())?;
        let killed =
            fs::write(files[1], "0").map_err(Into::into).and_then(|()| self.sacrifice(|| Ok(())));
        files.iter().zip(before).try_for_each(|(file, value)| fs::write(file, value))?;
        killed
    }

    /// Forks a process that runs `enter`, and then allocates until it is killed.
    fn sacrifice(&self, enter: impl FnOnce() -> io::Result<()>) -> Result<()> {
        self.score.write_at(b"1000", 0)?;
        let victim = agentvm_sys::process::fork(|| {
            enter()?;
            for _ in 0..MAX_STEPS {
                std::hint::black_box(vec![1_u8; STEP]).leak();
            }
            Ok(0)
        });
        let _ = self.score.write_at(&self.usual_score, 0);
        let victim = victim?;
        let has_ended = victim.ends_within(VICTIM_TIMEOUT)?;
        victim.kill();
        ensure!(victim.wait()? == 128 + libc::SIGKILL && has_ended, "the kernel did not kill it");
        Ok(())
    }
}

fn make(folder: &str) -> io::Result<()> {
    match fs::create_dir(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Moves every process, and then does what needs `from` to be empty.
fn move_all(from: &Path, to: &Path, then: impl Fn() -> io::Result<()>) -> Result<()> {
    for _ in 0..MOVE_TRIES {
        for pid in group::pids(from)? {
            // It may have ended.
            let _ = fs::write(to.join("cgroup.procs"), pid.to_string());
        }
        match then() {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                std::thread::sleep(Duration::from_millis(5));
            }
            done => return Ok(done?),
        }
    }
    None.context("a process would not leave the cgroup")
}
