//! Tells a contended glibc mutex from any other futex, and finds its owner.

use nix::libc::{
    FUTEX_CMD_MASK, FUTEX_LOCK_PI, FUTEX_LOCK_PI2, FUTEX_PRIVATE_FLAG, FUTEX_TID_MASK, FUTEX_WAIT,
    FUTEX_WAIT_BITSET, FUTEX_WAITERS,
};
use zerocopy::{FromBytes, IntoBytes};

// The bits of `kind`.
const TYPE: u32 = 3;
const RECURSIVE: u32 = 1;
const ADAPTIVE: u32 = 3;
const ROBUST: u32 = 16;
const INHERITS_PRIORITY: u32 = 32;
const PROTECTS_PRIORITY: u32 = 64;
const SHARED: u32 = 128;
const ELISION: u32 = 256 | 512;

/// The lock word of a mutex that is held and has waiters, unless that word holds the owner.
const CONTENDED: u32 = 2;
/// The part of the lock word that holds a priority ceiling.
const CEILING: u32 = 0xfff8_0000;
/// Stands in `owner` while a robust mutex's new owner repairs what the dead one left.
const INCONSISTENT: u32 = i32::MAX as u32;
/// Every thread id, and so every count of threads, is below this.
const PID_LIMIT: u32 = 4 << 20;

/// The arguments of the futex system call in which a thread waits.
pub struct FutexCall {
    pub address: u64,
    pub operation: i32,
    pub expected: u32,
}

/// `struct __pthread_mutex_s` of a 64-bit glibc. Static initialisers make it ABI.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub struct Mutex {
    lock: u32,
    count: u32,
    owner: u32,
    users: u32,
    kind: u32,
    spins: u16,
    elision: u16,
    robust_list: [u64; 2],
}

/// The owner's id in the program's pid namespace, if every field of `mutex` is as glibc leaves it
/// while a thread waits in `call`.
pub fn owner(call: &FutexCall, mutex: &Mutex) -> Option<u32> {
    let &Mutex { lock, kind, .. } = mutex;
    let command = call.operation & FUTEX_CMD_MASK;
    let waits = matches!(command, FUTEX_WAIT | FUTEX_WAIT_BITSET) && call.expected == lock;
    let takes_over = matches!(command, FUTEX_LOCK_PI | FUTEX_LOCK_PI2);
    let named_in_lock = || {
        let owner = lock & FUTEX_TID_MASK;
        let agrees = mutex.owner == owner || (kind & ROBUST != 0 && mutex.owner == INCONSISTENT);
        (agrees && lock & FUTEX_WAITERS != 0).then_some(owner)
    };
    let protocol = kind & !(TYPE | SHARED | ELISION);
    let owner = match protocol {
        0 if waits && lock == CONTENDED => mutex.owner,
        PROTECTS_PRIORITY if waits && lock & !CEILING == CONTENDED => mutex.owner,
        ROBUST if waits => named_in_lock()?,
        _ if takes_over && protocol & !ROBUST == INHERITS_PRIORITY => named_in_lock()?,
        _ => return None,
    };
    let keeps_count = protocol != 0 || kind & TYPE == RECURSIVE;
    let is_private = call.operation & FUTEX_PRIVATE_FLAG != 0;
    let consistent = (1..PID_LIMIT).contains(&owner)
        && (1..PID_LIMIT).contains(&mutex.users)
        && keeps_count == (mutex.count != 0)
        && is_private == (kind & (SHARED | ROBUST) == 0)
        && (mutex.spins == 0 || kind & TYPE == ADAPTIVE)
        && (mutex.robust_list == [0; 2]) == (kind & ROBUST == 0);
    consistent.then_some(owner)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL: FutexCall = FutexCall {
        address: 0x1000,
        operation: FUTEX_WAIT | FUTEX_PRIVATE_FLAG,
        expected: CONTENDED,
    };

    fn owner_in(words: [u32; 10]) -> Option<u32> {
        owner(&CALL, &zerocopy::transmute!(words))
    }

    #[test]
    fn the_other_locks_of_glibc_are_no_mutexes() {
        assert_eq!(owner_in([2, 0, 1, 1, 0, 0, 0, 0, 0, 0]), Some(1));
        // An arena of malloc: its lock, its flags, "has fast chunks", and empty bins.
        assert_eq!(owner_in([2, 0, 1, 0, 0, 0, 0, 0, 0, 0]), None);
        // A stream: its lock, a count, and the address of the owner's control block.
        assert_eq!(owner_in([2, 1, 0x6c0, 0x7f12, 0, 0, 0, 0, 0, 0]), None);
    }
}
