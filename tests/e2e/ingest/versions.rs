//! Every stock client reaches every viewer through tracyd.

use tracyd_test_support::{CaptureTool, Everything, PROTOCOLS, Sandbox, StrictViewer};

use crate::helpers::profile::tracyd;

fn reaches_every_viewer(protocol: u32, fibers: bool) {
    let everything = Everything { protocol, fibers };
    let program = everything.program().build();
    let tools = CaptureTool::PROTOCOLS.map(CaptureTool::new);
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);

    let mut session = tracyd.run(&[], program, &["wait"]);
    session.wait_for_stdout("done");
    let captures = tools.map(|tool| tool.start(&sandbox, session.address));
    let viewers = PROTOCOLS.map(|viewer| {
        let connection = StrictViewer::new(viewer).connect(session.address);
        (viewer, connection.finish_in_background())
    });
    session.close_stdin();

    for (viewer, model) in viewers {
        eprintln!("viewer {viewer}");
        everything.check(&model.join().unwrap(), viewer);
    }
    for capture in captures {
        assert_eq!(capture.finish(), everything.captured());
    }
    let recording = session.finish();
    assert_eq!(tracyd.report(&recording)["faults"], serde_json::json!([]));

    eprintln!("replay");
    let replay = tracyd.replay(&recording);
    let model = StrictViewer::new(83).connect(replay.address).finish();
    everything.check(&model, 83);
}

macro_rules! clients {
    ($($name:ident: $protocol:literal, $fibers:literal;)*) => {$(
        #[test]
        fn $name() {
            reaches_every_viewer($protocol, $fibers);
        }
    )*};
}

clients! {
    client_64: 64, true;
    client_66: 66, true;
    client_69: 69, true;
    client_74: 74, true;
    client_76: 76, true;
    client_82: 82, true;
    client_83: 83, true;
    client_83_without_fibers: 83, false;
}
