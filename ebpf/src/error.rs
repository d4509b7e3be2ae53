//! Says why the kernel has refused the probes.

use std::io;

use nix::libc::{EMFILE, ENFILE, ENOMEM, EPERM};

use crate::{host, kernel_features};

/// The reason why the probes could not be loaded or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this kernel has no BTF type information ({0}); use one that was built with \
         CONFIG_DEBUG_INFO_BTF, as Debian's, Ubuntu's and Fedora's kernels are"
    )]
    NoBtf(String),
    #[error(
        "not permitted to load eBPF probes; run tracyd with sudo, or give it CAP_BPF and CAP_PERFMON"
    )]
    NotPermitted,
    #[error(
        "this kernel can lock up when an eBPF probe copies a stack; update it to Linux 6.1.36 or \
         a later 6.1, or to 6.4 or later"
    )]
    LocksUp,
    #[error(
        "the kernel's lockdown keeps eBPF probes from reading its memory; boot with \
         lockdown=integrity in place of lockdown=confidentiality"
    )]
    LockedDown,
    #[error("cannot start a thread ({0}); raise the limit on tasks")]
    NoThread(io::Error),
    #[error("this kernel's eBPF lacks {0}; Linux 6.1 has all that the probes need")]
    Lacks(String),
    #[error("cannot {action}")]
    Kernel { action: String, source: Cause },
}

impl Error {
    /// Whether the kernel itself is the cause, so that no privilege or higher limit would help.
    pub fn is_of_kernel(&self) -> bool {
        match self {
            Self::NotPermitted | Self::NoThread(_) => false,
            Self::Kernel { source, .. } => !has_errno(source, &[ENOMEM, EMFILE, ENFILE]),
            _ => true,
        }
    }
}

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

fn has_errno(cause: &Cause, numbers: &[i32]) -> bool {
    let first: &dyn std::error::Error = &**cause;
    std::iter::successors(Some(first), |error| error.source())
        .filter_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
        .any(|number| numbers.contains(&number))
}

pub(crate) fn attempt<T>(
    action: &str,
    work: impl FnOnce() -> Result<T, Cause>,
) -> Result<T, Error> {
    work().map_err(|source| {
        let denied = has_errno(&source, &[EPERM]);
        if denied && !host::limits_maps_for_root() {
            return Error::NotPermitted;
        }
        let lacking = kernel_features().into_iter().filter(|it| !it.1);
        let lacking = Vec::from_iter(lacking.map(|it| it.0));
        if host::is_locked_down() {
            Error::LockedDown
        } else if !lacking.is_empty() {
            Error::Lacks(lacking.join(", "))
        } else if denied {
            Error::NotPermitted
        } else {
            Error::Kernel {
                action: action.to_owned(),
                source,
            }
        }
    })
}
