//! Tests that boot a virtual machine of their own, and a check of the plan of the guest suite.

mod cgroups;
mod hotplug;
mod kernels;
mod package;
mod plan;
