//! How a viewer's queries for symbols, names and strings are answered.

use tracyd_protocol::{Decoder, FrameReader, Item, Query, Version, Welcome};
use tracyd_recording::*;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::model::Model;

#[test]
fn addresses_are_made_up_and_group_by_function() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let [library, linux] = [ModuleKind::Elf, ModuleKind::Kernel].map(|kind| {
        scene.recording.add_module(Module {
            path: "/lib/other".into(),
            build_id: Vec::new(),
            kind,
        })
    });
    let places = [
        (linux, 0x110),
        (scene.module, 0x111),
        (scene.module, 0x121),
        (library, 0x110),
        (library, u64::MAX - 1),
    ];
    let cut = kernel.intern_stack(
        &places.map(|(module, offset)| Frame { module, offset }),
        StackEnd::Truncated,
    );
    let empty = kernel.intern_stack(&[], StackEnd::NoUserContext);
    push(
        &mut kernel,
        &[cut, empty].map(|stack| Event::cpu_sample(START + 5, scene.main, stack, None)),
    );
    scene.finish([kernel]);

    let model = scene.view(83);
    let samples = &model.thread("main").samples;
    let frames: Vec<_> = samples[0].stack.frames().collect();
    let [
        linux,
        helper,
        function,
        same_helper,
        same_function,
        library,
        _,
        root,
    ] = frames[..]
    else {
        panic!("{frames:?}");
    };
    assert_eq!([linux.address >> 63, library.address >> 63], [1, 0]);
    assert_eq!(
        (helper.symbol, function.symbol),
        (same_helper.symbol, same_function.symbol)
    );
    assert_eq!(function.symbol + 0x11, function.address);
    assert!((function.symbol + 1..function.symbol + 0x100).contains(&helper.symbol));
    assert_ne!(library.symbol, function.symbol);
    assert_eq!(
        (&*library.image, &*root.function),
        ("/lib/other", "[truncated]")
    );
    assert_eq!(
        (samples[1].time, samples[1].stack.functions()),
        (6, vec!["[no user context]"])
    );
}

#[test]
fn answers_wait_for_symbols_and_for_a_new_threads_name() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let mut sample = |time, offset| {
        let stack = scene.stack(&mut kernel, &[offset], StackEnd::Complete);
        push(
            &mut kernel,
            &[Event::cpu_sample(time, scene.main, stack, None)],
        );
        kernel.flush();
    };
    let functions = |model: &Model| {
        Vec::from_iter(
            model
                .samples()
                .map(|sample| sample.stack.functions().concat()),
        )
    };
    let mut watcher = scene.watch(83);
    sample(START + 1, 0x110);
    assert_eq!(functions(watcher.settle()), [""]);

    scene.resolve();
    scene.recording.rename_thread(scene.main, "renderer");
    watcher.now += 2 * SECOND;
    assert_eq!(functions(watcher.settle()), ["f1"]);
    assert_eq!(watcher.settle().thread("renderer").id, 100);

    sample(watcher.now, 0x210);
    watcher.settle();
    watcher.now += 600 * SECOND;
    assert_eq!(functions(watcher.settle()), ["f1", "game+0x210"]);
}

#[test]
fn queries_for_what_was_not_issued_get_placeholders() {
    let scene = Scene::new();
    let mut stream = scene.watch(83).stream;
    let ids = [0, 2, 1 << 40, u64::MAX];
    let kinds = [
        Query::String,
        Query::ThreadString,
        Query::PlotName,
        Query::FrameName,
        Query::FiberName,
    ];
    let strings = kinds.into_iter().flat_map(|kind| ids.map(kind));
    let others = ids.into_iter().flat_map(|id| {
        [
            Query::SourceLocation(id),
            Query::CallstackFrame(id),
            Query::Symbol(id),
        ]
    });
    // The file can be read, but no event has named it.
    let source = Query::transfer(SOURCE_FILE.as_bytes()).chain([Query::SourceCode(1)]);
    for query in strings.chain(others).chain(source) {
        stream.receive(&query.encode(Version::V83));
    }
    stream.advance(START).unwrap();

    let mut frames = FrameReader::new();
    frames.feed(&stream.output()[1 + Welcome::size(Version::V83)..]);
    let frame = frames.next_frame().unwrap().unwrap();
    let items: Vec<_> = Decoder::new(Version::V83)
        .items(frame)
        .map(Result::unwrap)
        .collect();
    let count = |wanted: fn(&Item) -> bool| items.iter().filter(|item| wanted(item)).count();
    assert_eq!(
        count(|item| matches!(
            item,
            Item::String {
                text: b"[unknown]",
                ..
            }
        )),
        20
    );
    assert_eq!(
        count(|item| matches!(
            item,
            Item::SourceLocation { .. }
                | Item::CallstackFrame { .. }
                | Item::SymbolInformation { .. }
        )),
        12
    );
    assert!(items.contains(&Item::AckSourceCodeNotAvailable { id: 1 }));

    stream.receive(&[200; Query::SIZE]);
    assert!(stream.advance(START).is_err());
}
