use std::time::Duration;

use tracyd_control::Tally;

use super::*;

fn add(
    store: &mut Store,
    (uid, exe): (u32, &str),
    age: u64,
    bytes: u64,
    limits: &StoreLimits,
) -> bool {
    let recording = tempfile::tempfile().unwrap();
    recording.set_len(bytes).unwrap();
    let stored = Stored {
        unix_seconds: unix_seconds() - age,
        pid: age as u32,
        real_uid: uid,
        exe: exe.into(),
        ..Stored::default()
    };
    store
        .add(stored, None, recording, limits)
        .unwrap()
        .is_some()
}

#[test]
fn a_crash_loop_keeps_its_first_and_its_latest_and_counts_the_rest() {
    let (directory, limits) = (tempfile::tempdir().unwrap(), StoreLimits::default());
    let mut store = Store::open(directory.path().into()).unwrap();
    for age in (1..=30).rev() {
        assert!(add(&mut store, (0, "loop"), age * 100, 1, &limits));
    }
    assert_eq!(
        (0..50)
            .filter(|_| add(&mut store, (0, "loop"), 0, 1, &limits))
            .count(),
        MAX_BURST
    );
    assert!(add(&mut store, (0, "other"), 0, 1, &limits));
    store.upkeep(&limits);
    let store = Store::open(directory.path().into()).unwrap();
    assert_eq!(store.list().count(), MAX_PER_PROGRAM + 1);
    assert_eq!(
        (
            store.list().next().unwrap().pid,
            store.list().map(|it| it.repeats).sum()
        ),
        (3000, 45u64)
    );
}

#[test]
fn each_fault_keeps_its_count_and_its_times_whatever_is_not_stored() {
    let (directory, limits) = (tempfile::tempdir().unwrap(), StoreLimits::default());
    let mut store = Store::open(directory.path().into()).unwrap();
    let now = unix_seconds();
    let spread = (1..=30)
        .rev()
        .map(|age| (if age == 29 { "rare" } else { "loop" }, age * 100));
    let burst = (0..50).map(|index| (if index == 20 { "late" } else { "loop" }, 0));
    for (signature, age) in spread.chain(burst) {
        let stored = Stored {
            unix_seconds: now - age,
            signature: signature.into(),
            tally: Some(Tally::at(now - age, 1)),
            ..Stored::default()
        };
        store
            .add(stored, None, tempfile::tempfile().unwrap(), &limits)
            .unwrap();
    }
    store.upkeep(&limits);
    let store = Store::open(directory.path().into()).unwrap();
    let tally = |signature| {
        let entries = store.list().filter(|it| it.signature == signature);
        entries
            .filter_map(|it| it.tally)
            .reduce(Tally::plus)
            .unwrap()
    };
    assert_eq!(
        tally("loop"),
        Tally::at(now - 3000, 1).plus(Tally::at(now, 77))
    );
    assert_eq!(
        ["rare", "late"].map(tally),
        [Tally::at(now - 2900, 1), Tally::at(now, 1)]
    );
}

#[test]
fn the_old_and_the_greedy_make_room() {
    let directory = tempfile::tempdir().unwrap();
    let limits = StoreLimits {
        max_size: 1 << 20,
        max_age: Duration::from_secs(5000),
    };
    let mut store = Store::open(directory.path().into()).unwrap();
    add(&mut store, (1, "expired"), 6000, 1, &limits);
    add(&mut store, (1, "modest"), 4000, 1, &limits);
    for age in (1..10).rev() {
        add(&mut store, (2, "large"), age * 100, 400 << 10, &limits);
    }
    assert_eq!(
        store
            .list()
            .map(|it| (&*it.exe, it.pid))
            .collect::<Vec<_>>(),
        [("modest", 4000), ("large", 200), ("large", 100)]
    );
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 3);
}

#[test]
fn a_user_or_a_file_past_its_limits_is_refused() {
    let (directory, limits) = (tempfile::tempdir().unwrap(), StoreLimits::default());
    let mut store = Store::open(directory.path().into()).unwrap();
    let recording = tempfile::tempfile().unwrap();
    recording.set_len(limits.max_size / 2 + 1).unwrap();
    let error = store
        .add(Stored::default(), None, recording, &limits)
        .unwrap_err();
    assert!(error.to_string().contains("store.max_size"), "{error}");
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);

    imagine(&mut store, MAX_USER_BURST);
    assert!(!add(&mut store, (0, "new"), 0, 1, &limits));
    assert!(add(&mut store, (1, "new"), 0, 1, &limits));
}

#[test]
fn entries_past_the_limits_of_number_and_age_go_even_if_unreadable() {
    let directory = tempfile::tempdir().unwrap();
    let names = [
        ("1-1", UNIX_EPOCH),
        ("2-2", SystemTime::now()),
        ("notes", UNIX_EPOCH),
    ];
    let paths = names.map(|(name, changed)| {
        let path = directory.path().join(name);
        fs::create_dir(&path).unwrap();
        File::open(&path).unwrap().set_modified(changed).unwrap();
        path
    });
    let mut store = Store::open(directory.path().into()).unwrap();
    imagine(&mut store, MAX_ENTRIES + 1);
    store.upkeep(&StoreLimits::default());
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
    assert_eq!(
        (store.list().count(), &*store.list().next().unwrap().id),
        (MAX_ENTRIES, "1")
    );
}

/// Adds fresh entries of root's, which are not on the disk.
fn imagine(store: &mut Store, count: usize) {
    store.forget_removed();
    for key in 0..count as u64 {
        let (id, exe) = (key.to_string(), key.to_string());
        let stored = Stored {
            id,
            exe,
            unix_seconds: unix_seconds(),
            ..Stored::default()
        };
        store.entries.insert(
            key,
            StoreEntry {
                stored,
                bytes: 1,
                has_unwritten_repeats: false,
            },
        );
    }
    store.next = count as u64;
}
