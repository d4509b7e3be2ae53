//! Encrypts the address of a program's generated code, so that only this machine can read it.
//!
//! A map that is written after the session names addresses, and the recording has only offsets. The
//! plain address would tell the receiver of a recording where a running program has its code.

#![expect(
    deprecated,
    reason = "no other keyed hash in std is the same in every release"
)]

use std::fs;
use std::hash::{Hasher, SipHasher};
use std::sync::LazyLock;

use tracyd_recording::SealedAddress;

/// The key is the random id that the kernel draws at each boot. No recording holds it.
static KEY: LazyLock<Option<u128>> = LazyLock::new(|| {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&id.trim().replace('-', ""), 16).ok()
});

pub fn seal(address: u64) -> Option<SealedAddress> {
    Some(seal_with((*KEY)?, address))
}

/// Returns `None` on another machine, and after a reboot.
pub fn unseal(sealed: SealedAddress) -> Option<u64> {
    unseal_with((*KEY)?, sealed)
}

fn seal_with(key: u128, address: u64) -> SealedAddress {
    let tag = hash(key, b"tag", address);
    let masked = address ^ hash(key, b"mask", tag);
    SealedAddress { tag, masked }
}

fn unseal_with(key: u128, sealed: SealedAddress) -> Option<u64> {
    let address = sealed.masked ^ hash(key, b"mask", sealed.tag);
    (seal_with(key, address) == sealed).then_some(address)
}

fn hash(key: u128, purpose: &[u8], value: u64) -> u64 {
    let mut hasher = SipHasher::new_with_keys(key as u64, (key >> 64) as u64);
    hasher.write(purpose);
    hasher.write(&value.to_le_bytes());
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_opens_an_address() {
        let address = 0x7f12_3456_7000;
        let sealed = seal_with(1, address);
        assert!(sealed.masked != address && sealed.tag != address);
        assert_eq!(
            [1, 2].map(|key| unseal_with(key, sealed)),
            [Some(address), None]
        );
    }
}
