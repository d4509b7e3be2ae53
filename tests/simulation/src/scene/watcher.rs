//! Joins a strict viewer to a recording, with no socket between them.

use tracyd_recording::*;
use tracyd_test_support::StrictViewer;
use tracyd_test_support::model::Model;
use tracyd_tracy_server::Stream;

/// A strict viewer and the server's stream to it, on a clock that the test sets.
pub struct Watcher {
    pub stream: Stream,
    pub(super) viewer: StrictViewer,
    pub now: Time,
}

impl Watcher {
    /// Makes the viewer ask nothing, for tests whose answers would take gigabytes.
    pub fn without_queries(self) -> Self {
        let viewer = self.viewer.credits(0);
        Self { viewer, ..self }
    }

    /// Runs both sides until neither has anything to say.
    #[track_caller]
    pub fn settle(&mut self) -> &Model {
        loop {
            let is_busy = self.stream.advance(self.now).unwrap();
            let output = self.stream.output();
            if !is_busy && output.is_empty() {
                return self.viewer.model().unwrap();
            }
            if let Err(reason) = self.viewer.feed(output) {
                panic!("the strict viewer rejects the stream: {reason}");
            }
            self.stream.consume(output.len());
            self.stream.receive(&self.viewer.take_output());
        }
    }

    #[track_caller]
    pub fn finish(mut self) -> Model {
        self.settle();
        let model = self.viewer.finish().unwrap();
        assert!(self.stream.is_done());
        model
    }
}

/// The count in tracyd's last message that contains `text`.
pub fn told(model: &Model, text: &str) -> Option<u64> {
    let message = model
        .messages
        .iter()
        .rfind(|message| message.text.contains(text))?;
    message
        .text
        .rsplit(": ")
        .find_map(|part| part.split(' ').next()?.parse().ok())
}
