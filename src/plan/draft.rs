//! Completes a plan with what only I/O can find out.

use std::ops::Deref;
use std::path::PathBuf;

use agentvm_protocol::spec::{Addition, BinfmtHandler, Descriptor, SeccompFilter};
use anyhow::Result;
use oci_spec::runtime::LinuxResources;

use super::private::Disk;
use super::{BackendKind, Plan, Shape, ViewSource, egress, resources};

/// The plan as far as `config.json` and the settings decide it. `create` reads it to prepare the
/// [`HostInputs`], and cannot change it.
#[derive(Debug)]
pub struct Draft {
    pub(super) plan: Plan,
    /// The spec's, from which the host cgroup's limits follow if the guest is a saved one.
    pub(super) resources: LinuxResources,
    pub(super) backend: BackendKind,
}

/// What `create` has prepared on the host for one container.
#[derive(Debug)]
pub struct HostInputs {
    /// The VM for a guest that comes from a checkpoint or a snapshot.
    pub restored: Option<Shape>,
    pub seccomp: Option<SeccompFilter>,
    /// A folder with the profile's CA, which the guest gets at [`Plan::trust_folder`].
    pub trust_folder: Option<PathBuf>,
    /// Where else the guest shows that folder's files.
    pub additions: Vec<Addition>,
    /// The disks for private folders, each with the host's file that holds it.
    pub private_disks: Vec<(Disk, PathBuf)>,
    /// The profile's, which replace the image's.
    pub variables: Vec<(String, String)>,
    /// The host's, oldest first.
    pub binfmt_handlers: Vec<BinfmtHandler>,
    pub descriptors: Vec<Descriptor>,
    /// Whether its terminal is relayed to the caller's own.
    pub borrows_terminal: bool,
    /// How many of the descriptors are from socket activation.
    pub listen_fds: u32,
    /// What a `startContainer` hook reads.
    pub hook_state: String,
    pub reports_timeline: bool,
    pub relays_sockets: bool,
}

impl Deref for Draft {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl Draft {
    /// Mounts the guest's own copies in the place of the folders under review, which are given by
    /// their place in the view. A profile must see these, and not the host's originals.
    pub fn with_mounts(mut self, replaced: &[(usize, ViewSource)]) -> Self {
        for (index, source) in replaced {
            self.plan.view.mounts[*index].source = source.clone();
        }
        self
    }

    pub fn finish(self, inputs: HostInputs) -> Result<Plan> {
        let mut plan = self.plan;
        if let Some(shape) = inputs.restored {
            let memory = plan.allocation.for_host_meanwhile(shape, self.backend);
            (plan.shape, plan.resources) =
                (shape, resources::for_new_host_group(&self.resources, memory));
        }
        if let Some(folder) = inputs.trust_folder {
            plan.mount_trust_folder(folder);
        }
        inputs.private_disks.into_iter().for_each(|(disk, file)| plan.add_private_disk(disk, file));
        plan.add_binfmt_handlers(inputs.binfmt_handlers);
        let (guest, count) = (&mut plan.guest, inputs.listen_fds);
        egress::set_variables(&mut guest.process.env, &inputs.variables);
        if count > 0 {
            guest.process.env.extend([format!("LISTEN_FDS={count}"), "LISTEN_PID=1".into()]);
        }
        guest.process.descriptors = inputs.descriptors;
        guest.process.has_bare_newlines = inputs.borrows_terminal;
        // The spec's is for execs alone.
        guest.process.cpu_affinity = None;
        guest.additions = inputs.additions;
        guest.seccomp = inputs.seccomp;
        guest.hook_state = inputs.hook_state;
        guest.report_timeline = inputs.reports_timeline;
        guest.relays_sockets = inputs.relays_sockets;
        Ok(plan)
    }
}
