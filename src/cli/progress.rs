//! A line on a terminal that shows how far a long transfer has come.

use std::sync::Arc;
use std::time::Duration;

use client::{Files, Step};
use importer::Observer;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

const QUIET_FOR: Duration = Duration::from_millis(500);
const REDRAW_EVERY: Duration = Duration::from_millis(200);

/// Shows what `transfer` moves through the files that it is given.
pub async fn shown<T>(verb: &'static str, files: Files, transfer: impl AsyncFnOnce(Files) -> T) -> T {
    observed(verb, async |observer| transfer(files.observed_by(move |step| observer(step))).await).await
}

/// Shows what `transfer` tells the observer that it is given.
pub async fn observed<T>(verb: &'static str, transfer: impl AsyncFnOnce(Observer) -> T) -> T {
    let bar = ProgressBar::hidden().with_prefix(verb).with_finish(ProgressFinish::AndClear);
    let style = |template| ProgressStyle::with_template(template).expect("the template is well formed");
    bar.set_style(style("{prefix} {bytes}, {bytes_per_sec}"));
    let observer = bar.clone();
    let observe = Arc::new(move |step| match step {
        Step::Planned(0) => {}
        Step::Planned(bytes) => {
            observer.set_length(observer.position() + bytes);
            observer.set_style(style("{prefix} {bytes} of {total_bytes}, {bytes_per_sec} {wide_bar}"));
        }
        Step::Moved(bytes) => observer.inc(bytes),
        _ => {}
    });
    let draw = async {
        tokio::time::sleep(QUIET_FOR).await;
        bar.set_draw_target(ProgressDrawTarget::stderr());
        bar.enable_steady_tick(REDRAW_EVERY);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = transfer(observe) => outcome,
        never = draw => never,
    };
    bar.finish_and_clear();
    outcome
}
