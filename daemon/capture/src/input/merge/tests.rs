//! The merge of real rings, with a sink that is not always ready.

use proptest::prelude::*;
use tracyd_ebpf::Feeder;
use tracyd_test_support::for_all;

use super::*;

const CPUS: u16 = 3;
const LAST_TIME: Time = 100;

/// The bytes of a [`Record::LostSample`], whose task serves as a serial number.
fn record(time: Time, serial: u64) -> Vec<u8> {
    const SIZE_AND_KIND: u64 = 32 | 17 << 32;
    [time, SIZE_AND_KIND, serial, 0]
        .map(u64::to_ne_bytes)
        .concat()
}

struct Collector {
    refusals: Vec<bool>,
    taken: Vec<(Time, u64)>,
}

impl Sink for Collector {
    fn is_ready(&mut self, _record: &Record) -> bool {
        !self.refusals.pop().unwrap_or(false)
    }

    fn take(&mut self, time: Time, input: Input) {
        let Input::Probe {
            cpu,
            record: Record::LostSample { task, .. },
        } = input
        else {
            panic!("no other record was written");
        };
        // The feeder adds the number of the CPU to each task.
        self.taken.push((time, task.get() - u64::from(cpu)));
    }
}

/// Writes each record to its CPU's ring, or past the last CPU to the copied records. Returns the
/// times and serial numbers that come out.
fn merge(
    records: &[(Time, u16)],
    mut horizons: Vec<Time>,
    refusals: Vec<bool>,
) -> Vec<(Time, u64)> {
    let (mut feeder, mut rings) = Feeder::new(CPUS).unwrap();
    let mut owned = VecDeque::new();
    for (serial, &(time, cpu)) in (1..).zip(records) {
        match cpu {
            CPUS => owned.push_back((time, OwnedRecord::Probe(record(time, serial).into()))),
            _ => assert!(feeder.push(cpu, time, &record(time, serial))),
        }
    }
    let (mut latest, taken) = (0, Vec::new());
    let mut sink = Collector { refusals, taken };
    horizons.sort_unstable();
    for horizon in horizons.into_iter().chain([LAST_TIME]) {
        while !(Batch {
            horizon,
            perf_fullness: 0.0,
            backlogs: rings.backlogs().collect(),
            owned: &mut owned,
            task_table: None,
            latest: &mut latest,
        })
        .drain(&mut sink)
        {}
        assert!(sink.taken.iter().all(|&(time, _)| time <= horizon));
    }
    sink.taken
}

#[test]
fn each_record_comes_once_and_in_order_of_time() {
    let cases = (
        prop::collection::vec((0..LAST_TIME, 0..=CPUS), 0..80),
        prop::collection::vec(0..LAST_TIME, 0..5),
        prop::collection::vec(any::<bool>(), 0..80),
    );
    for_all(200, cases, |(mut records, horizons, refusals)| {
        records.sort_by_key(|&(time, _)| time);
        let mut taken = merge(&records, horizons, refusals);
        assert!(taken.is_sorted_by_key(|&(time, _)| time));
        taken.sort_unstable();
        assert_eq!(
            taken,
            Vec::from_iter(records.iter().map(|it| it.0).zip(1..))
        );
    });
}

#[test]
fn a_late_record_keeps_its_place_in_its_ring_and_time_never_runs_back() {
    let cases = (
        prop::collection::vec((0..LAST_TIME, 0..CPUS), 0..80),
        prop::collection::vec(any::<bool>(), 0..80),
    );
    for_all(200, cases, |(records, refusals)| {
        let taken = merge(&records, Vec::new(), refusals);
        assert_eq!(taken.len(), records.len());
        assert!(taken.is_sorted_by_key(|&(time, _)| time));
        let written = |serial: u64| records[serial as usize - 1];
        assert!(
            taken
                .iter()
                .all(|&(time, serial)| time >= written(serial).0)
        );
        for cpu in 0..CPUS {
            let serials = taken
                .iter()
                .map(|it| it.1)
                .filter(|&it| written(it).1 == cpu);
            assert!(serials.is_sorted_by(|a, b| a < b));
        }
    });
}
