//! The benchmark: a real daemon, driven through its socket by libblkio.

mod alongside;
mod client;
mod compression;
mod figure;
mod guest_ram;
mod neighbour;
mod options;
mod reference;
mod report;
mod rows;
mod runner;
mod subject;

use anyhow::{Result, bail};

use self::rows::Row;
use self::runner::Runner;
use self::subject::{Launcher, Subject, Variant};
use crate::device::catalog;

pub use self::figure::{Figure, Unit};
pub use self::options::Options;
pub use self::report::{Measure, Report};

pub fn run(options: &Options) -> Result<Report> {
    if let Some(pages) = options.pages.as_ref().filter(|_| options.compress) {
        return compression::run(options, pages);
    }
    let rows = chosen_rows(options)?;
    // This comes before any driver loads, since it notes the environment.
    let launcher = Launcher::new(options);
    let (mut measures, mut device) = (Vec::new(), None);
    let subject = if let Some(path) = &options.socket_path {
        Subject::existing(path, options.allow_writes)?
    } else {
        // The references come first, so that this process has left the GPU before the daemon runs.
        measures = reference::measure(
            device.insert(catalog::resolve_one(options.first_device())?),
            options,
        )?;
        launcher.start(Variant::Plain)?
    };
    let mut runner = Runner::new(options, &launcher, &subject, device)?;
    let mut left_out = Vec::new();
    for row in &rows {
        match runner.obstacle(row) {
            Some(why) if options.only.is_empty() => left_out.push(format!("{}: {why}", row.name)),
            Some(why) => bail!("cannot run the row '{}': {why}", row.name),
            None => measures.extend(runner.measure(row)?),
        }
    }
    compare_with_staged(&rows, &mut measures);
    Ok(Report {
        subject: subject.description.clone(),
        size: runner.disk_size(),
        guest_memory: runner.guest_memory(),
        ready_seconds: subject.ready_seconds,
        rows: measures,
        compression: Vec::new(),
        left_out,
    })
}

fn chosen_rows(options: &Options) -> Result<Vec<Row>> {
    let mut rows = rows::named();
    let sweep = if options.sweep { rows::sweep() } else { Vec::new() };
    let ours = rows.iter().chain(&sweep).map(|row| row.name.as_str());
    let names: Vec<_> = reference::ROWS.into_iter().chain(ours).collect();
    options.check_rows(&names)?;
    rows.retain(|row| options.wants(&row.name));
    rows.extend(sweep);
    Ok(rows)
}

fn compare_with_staged(rows: &[Row], measures: &mut [Measure]) {
    let all = measures.to_vec();
    for measure in measures {
        let twin = rows.iter().find(|row| row.name == measure.name).and_then(|row| row.staged_twin);
        let staged = all.iter().find(|it| Some(it.name.as_str()) == twin && it.op == measure.op);
        measure.worst_against_staged = staged.map(|staged| measure.worst_against(staged));
    }
}
