//! Profiles, saved reports and outputs: all that needs no toolchain.

use std::fs;

use crate::{FIXTURES, Scratch, assert_fails, assert_says, json, stdout};

fn fixture(name: &str) -> String {
    fs::read_to_string(format!("{FIXTURES}/{name}")).unwrap()
}

#[test]
fn text_and_csv_reports_are_compared() {
    assert_says(
        &stdout(&["before.txt", "after.csv"]),
        "after takes 1.25× the time of before (1.00 against 0.80 ms), with fewer instructions (-4.0%) \
         but fewer eligible warps (1.25 against 2.50 a scheduler).",
    );
    let report = json(&["before.txt", "after.csv"]);
    let metrics = report["profiles"][0]["metrics"].as_array().unwrap();
    assert_eq!(metrics.len(), 13);
    assert_eq!(metrics[0]["name"], "Eligible Warps Per Scheduler");
    // It grew fivefold, but from nearly nothing.
    assert_eq!(metrics[6]["name"], "L1/TEX Hit Rate");
}

#[test]
fn limits_set_the_exit_status() {
    stdout(&["before.txt", "after.csv", "--max-slowdown", "25"]);
    assert_fails(
        &["before.txt", "after.csv", "--max-slowdown", "24%"],
        1,
        "after is +25.0% on before",
    );
    stdout(&["after.csv", "before.txt", "--max-slowdown", "0"]);
    assert_fails(
        &["after.csv", "before.txt", "--max-spread", "24"],
        1,
        "after is +25.0% on before",
    );
    assert_fails(&["before.txt", "after.csv", "--max-spread", "NaN"], 2, "expected a percentage");
}

/// A profile of launches, each a kernel, its blocks and its milliseconds.
fn profile(scratch: &Scratch, name: &str, launches: &[(&str, u32, f64)]) -> String {
    let launch = |(kernel, blocks, time): &(&str, u32, f64)| {
        format!(
            "{kernel}() ({blocks}, 1, 1)x(32, 1, 1), Context 1, Stream 7\nDuration ms {time:.4}\n"
        )
    };
    scratch.write(name, launches.iter().map(launch).collect::<String>())
}

#[test]
fn no_launch_hides_behind_another_or_goes_missing() {
    let scratch = Scratch::new();
    let before = profile(&scratch, "before.txt", &[("f", 900, 2.0), ("f", 90, 0.4), ("g", 5, 1.0)]);
    let (large, small, other) = (("f", 900, 2.0), ("f", 90, 0.4), ("g", 5, 1.0));
    for (launches, status, words) in [
        (
            &[("f", 900, 2.2), small, ("f", 1, 0.001), other][..],
            1,
            "+10.0% on before at (900, 1, 1)",
        ),
        // The same grid, with almost nothing to do.
        (&[("f", 900, 2.2), ("f", 900, 0.001), small, other], 1, "+10.0% on before at (900, 1, 1)"),
        (&[large, small, ("g", 10, 1.5)], 1, "g(): after is +50.0%"),
        (&[large, small, other, ("g", 1, 0.5)], 1, "+50.0% on before over all its launches"),
        (&[small, other], 2, "after has no launch of (900, 1, 1)"),
        (&[large, small, ("h", 5, 1.0)], 2, "g(): after has no such kernel"),
    ] {
        let after = profile(&scratch, "after.txt", launches);
        assert_fails(&[&before, &after, "--max-slowdown", "5"], status, words);
    }
    let repeated = profile(&scratch, "after.txt", &[large, small, other, ("g", 5, 1.02)]);
    assert_says(&stdout(&[&before, &repeated, "--max-slowdown", "5"]), "the mean of 2 launches");
}

#[test]
fn a_profile_that_holds_an_error_passes_no_limit() {
    let scratch = Scratch::new();
    let messages = "==WARNING== Clocks are not locked.\n==ERROR== LaunchFailed\n";
    let partial = scratch.write("partial.txt", messages.to_owned() + &fixture("before.txt"));
    assert_says(&stdout(&["before.txt", &partial]), "==ERROR== LaunchFailed");
    assert_fails(&["before.txt", &partial, "--max-slowdown", "5"], 2, "==ERROR== LaunchFailed");
    let empty = scratch.write("empty.txt", format!("{messages}Section: A\nDuration ns (!) nan"));
    assert_fails(&["before.txt", &empty], 2, "==ERROR== LaunchFailed");
}

#[test]
fn a_benchmarks_times_decide_in_place_of_the_model() {
    let scratch = Scratch::new();
    let mut measured: serde_json::Value = serde_json::from_str(&fixture("measured.json")).unwrap();
    let time = |toolchain: &str, median: f64| {
        serde_json::json!({"toolchain": toolchain, "phase": "sums", "kernel": "guarded_sums",
            "median_ms": median, "p10_ms": median, "p90_ms": median, "runs": 9})
    };
    measured["times"] = serde_json::json!([time("11.1", 2.0), time("11.6", 2.04)]);
    let measured = scratch.write("times.json", measured.to_string());
    let arguments = ["report-v1.json", "-k", "guarded", "--measured", &measured, "--max-spread"];
    stdout(&[&arguments[..], &["5"]].concat());
    assert_fails(&[&arguments[..], &["1"]].concat(), 1, "sums: 11.6 is +2.0% on 11.1");
}

#[test]
fn the_first_releases_report_still_opens() {
    let text = stdout(&["report-v1.json"]);
    assert_says(&text, "Shared predicate: 11.1 sends its FSETP results through P5");
    assert_says(&text, "series term 6.00 6.00 0.0%");
    assert_says(&text, "forward 11.6 2.000 1.900 to 2.200 30 8.00 6.00");
    assert_says(&text, "fewer eligible warps");
    stdout(&["report-v1.json", "--kernel", "series", "--max-spread", "1"]);
    assert_fails(
        &["report-v1.json", "--kernel", "guarded", "--max-spread", "5"],
        1,
        "guarded_sums: 11.1",
    );
}

#[test]
fn times_from_a_machine_with_no_gpu_are_not_shown_as_times() {
    let scratch = Scratch::new();
    let mut measured: serde_json::Value = serde_json::from_str(&fixture("measured.json")).unwrap();
    measured["times"] = serde_json::json!([]);
    let measured = scratch.write("none.json", measured.to_string());
    assert_says(&stdout(&["report-v1.json", "--measured", &measured]), "Nothing was measured");
}

#[test]
fn bad_input_is_named() {
    let scratch = Scratch::new();
    let newer = scratch.write("newer.json", r#"{"version": 2}"#);
    let damaged = scratch.write("damaged.txt", fixture("before.txt").replace("800.00", "8oo"));
    let negative = scratch.write("negative.json", fixture("measured.json").replace("1.9", "-1.9"));
    for (arguments, message) in [
        (&["absent.cu"][..], "absent.cu: No such file"),
        (&["before.txt"], "give two or more"),
        (&["before.txt", &damaged], "damaged.txt: line 13: Duration: expected a number"),
        (&[&newer], "its version is 2"),
        (&["report-v1.json", "before.txt"], "not with Nsight Compute"),
        (&["report-v1.json", "--kernel", "absent"], "matches none of: blur"),
        (&["report-v1.json", "--measured", &negative], "must be positive"),
        (&["before.txt", "after.csv", "--toolchains", "12"], "need a .cu file"),
        (&["report-v1.json", "--threads", "64"], "need a .cu file or a cubin"),
        (&["tunable.cu", "tunable.cu"], "given twice"),
        (&["tunable.cu", "--work", "term=0*FFMA"], "the count of FFMA in a unit is 0"),
        (&["tunable.cu", "--html", "absent/page.html"], "cannot open its folder"),
    ] {
        assert_fails(arguments, 2, message);
    }
}

#[test]
fn an_output_never_destroys_a_users_file() {
    let scratch = Scratch::new();
    for name in ["tunable.cu", "before.txt"] {
        let precious = scratch.write(name, fixture(name));
        assert_fails(&["--json", &precious, "before.txt", "after.csv"], 2, "would overwrite");
        assert_eq!(fs::read_to_string(precious).unwrap(), fixture(name));
    }
    let damaged = scratch.write("damaged.txt", fixture("before.txt").replace("800.00", "8oo"));
    for precious in [damaged, scratch.write("times.json", fixture("measured.json"))] {
        assert_fails(&["--json", &precious, "before.txt", "after.csv"], 2, "would overwrite");
    }
    let saved = scratch.write("saved.json", fixture("report-v1.json"));
    fs::hard_link(&saved, scratch.path("link.html")).unwrap();
    assert_fails(&[&saved, "--html", &scratch.path("link.html")], 2, "also an input");
    assert_fails(&["--run", "tunable.cu", "--build-into", FIXTURES], 2, "holds other files");
    assert_fails(&[&saved, "--html", &saved], 2, "also an input");
    stdout(&["before.txt", "after.csv", "--json", &saved]);
}

#[test]
fn names_stay_text_and_the_page_needs_nothing_else() {
    let scratch = Scratch::new();
    let renamed = fixture("report-v1.json").replace("series", r"<script>a|b</script>\u001b[2J");
    let report = scratch.write("report.json", renamed);
    for format in ["--html", "--svg"] {
        let markup = stdout(&[&report, format, "-"]);
        assert!(markup.contains("&lt;script&gt;a|b") && markup.contains("<rect"));
        assert!(
            ["<script", "src=", "href=", "url("].iter().all(|fetches| !markup.contains(fetches))
        );
    }
    assert!(stdout(&[&report, "--markdown", "-"]).contains(r"\<script\>a\|b"));
    assert!(!stdout(&[&report]).contains('\x1b'));
}
