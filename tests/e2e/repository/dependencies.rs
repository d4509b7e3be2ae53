//! The privileged service cannot call the parsers of files that users control.

use tracyd_test_support::linked_crates;

#[test]
fn the_service_links_neither_the_symbolizer_nor_the_recording() {
    let [binary, service] = ["tracyd", "tracyd-service"].map(linked_crates);
    assert!(
        service.iter().any(|it| it == "tracyd-broker"),
        "{service:?}"
    );
    for parser in ["tracyd-symbolize", "tracyd-recording", "gimli", "zstd"].map(String::from) {
        // Otherwise the test would go on passing after a crate was renamed.
        assert!(binary.contains(&parser), "tracyd no longer links {parser}");
        assert!(
            !service.contains(&parser),
            "`cargo tree -p tracyd-service -e normal -i {parser}` shows what links it in"
        );
    }
}
