//! Tries the features of eBPF that the probes need. A distribution's kernel may have far newer ones
//! than its version says.

use std::path::Path;

use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};

use crate::btf::KERNEL_TYPES;

/// Each is the newest helper of a group that came together.
const HELPERS: [(&str, BpfHelper); 5] = [
    ("ring buffers", BpfHelper::BPF_FUNC_ringbuf_query),
    ("attach cookies", BpfHelper::BPF_FUNC_get_attach_cookie),
    ("a task's registers", BpfHelper::BPF_FUNC_task_pt_regs),
    ("loops", BpfHelper::BPF_FUNC_loop),
    ("dynamic pointers", BpfHelper::BPF_FUNC_dynptr_data),
];

/// Returns the name of each feature, and whether this kernel has it. Those that the caller may not
/// try are left out.
pub fn kernel_features() -> Vec<(&'static str, bool)> {
    let tried = HELPERS.into_iter().filter_map(|(name, helper)| {
        Some((
            name,
            is_helper_supported(ProgramType::PerfEvent, helper).ok()?,
        ))
    });
    let types = ("BTF", Path::new(KERNEL_TYPES).exists());
    [types].into_iter().chain(tried).collect()
}
