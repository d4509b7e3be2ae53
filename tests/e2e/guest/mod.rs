//! Tests that boot a virtual machine of their own, and a check of the plan of the guest suite.

mod cgroups;
mod growth;
mod host;
mod hotplug;
mod kernels;
mod memory;
mod package;
mod plan;
