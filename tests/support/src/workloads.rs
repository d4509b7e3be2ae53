//! Command lines on which real programs allocate heavily.

pub const PERL_HASHES: &[&str] = &[
    "perl",
    "-e",
    r#"my %kept; for my $round (1 .. 4) { for (1 .. 200000) { $kept{"key$_"} = { name => "x" x ($_ % 90), parts => [split //, "$_"] } } }"#,
];

pub const SQLITE_INDEX: &[&str] = &[
    "sqlite3",
    ":memory:",
    "create table t as select value a, hex(randomblob(20)) b from generate_series(1, 600000);
     create index i on t(b); select count(distinct upper(b) || lower(b)) from t;",
];
