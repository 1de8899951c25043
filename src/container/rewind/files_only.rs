//! Rewinds files, and leaves the guest, if there is one, to go on with them.

use anyhow::{Context, Result, ensure};

use super::{Extent, RewindOptions, Rewound, UNFINISHED, name_some, target};
use crate::container::files::Files;
use crate::container::{Container, ContainerData, ContainerInfo};
use crate::snapshot::{Snapshot, SnapshotStore, Unfinished};

impl Container {
    /// Restores the writable mounts alone.
    pub fn rewind_mounts(&self, options: RewindOptions<'_>) -> Result<Rewound> {
        let mut shelf = self.shelf_to_add_to()?;
        let (point, mounts) = (target(&shelf, options.label)?, self.mounts()?);
        let files = Files::mounts_of(self, &mounts);
        shelf.set_mounts(mounts);
        self.rewind_under_guest(&mut shelf, &point, (&files, Extent::Mounts), options)
    }

    pub(super) fn rewind_under_guest(
        &self,
        shelf: &mut SnapshotStore,
        point: &Snapshot,
        files: (&Files<'_>, Extent),
        options: RewindOptions<'_>,
    ) -> Result<Rewound> {
        let _hold = self.hold_still()?;
        let mut rewound = rewind(shelf, point, files, options, Some(self))?;
        if !options.is_dry {
            self.make_room(shelf, &mut rewound)?;
        }
        Ok(rewound)
    }
}

impl ContainerData {
    /// Restores the writable mounts of a container that has stopped or been removed.
    pub fn rewind_mounts(
        &self,
        label: &ContainerInfo,
        options: RewindOptions<'_>,
    ) -> Result<Rewound> {
        let mut shelf = SnapshotStore::open(self.path())?;
        let point = target(&shelf, options.label)?;
        let files = Files::left_by(self, label, &shelf)?;
        if !options.is_dry {
            self.reopen_reviews()?;
        }
        let rewound = rewind(&mut shelf, &point, (&files, Extent::Mounts), options, None)?;
        if !options.is_dry {
            shelf.sweep()?;
            shelf.close_log()?;
        }
        Ok(rewound)
    }
}

/// The guest of `running` is paused.
fn rewind(
    shelf: &mut SnapshotStore,
    point: &Snapshot,
    (files, extent): (&Files<'_>, Extent),
    options: RewindOptions<'_>,
    running: Option<&Container>,
) -> Result<Rewound> {
    let mut rewound = Rewound::new(shelf, point, extent, files.rewind(shelf, point, None)?)?;
    let (missing, has_steps) = (&rewound.survey.missing, !rewound.survey.steps.is_empty());
    if !missing.is_empty() {
        let cause = format!(
            "{} mounted from what has been removed or moved, or from what only the running \
             container can reach",
            name_some(missing)
        );
        ensure!(
            has_steps,
            "nothing was changed, since {cause}; put it back, or start the container"
        );
        rewound.warnings.push(format!("some files are left out, since {cause}"));
    }
    if options.is_dry {
        return Ok(rewound);
    }
    rewound.refuse_conflicts(options.force)?;

    let files_of = Some(point.label.clone());
    let earlier = shelf.unfinished().filter(|it| it.files_of == files_of).cloned();
    shelf.set_unfinished(earlier.clone());
    if has_steps {
        let (log, start) = shelf.begin_segment()?;
        if let Some(container) = running {
            // Now, so that the log stays in order even if this command is killed.
            container.machine()?.record(container.undo_log(shelf)?.as_ref())?;
        }
        if !options.skips_saving {
            let saved = shelf.automatic_point(start, &point.label);
            match earlier {
                Some(_) => rewound.note_second_save(&saved.label),
                None => {
                    shelf.set_unfinished(Some(Unfinished { saved: saved.label.clone(), files_of }))
                }
            }
            shelf.add_files(saved, shelf.pending().cloned())?;
        }
        files.rewind(shelf, point, Some(log)).context(UNFINISHED)?;
    }
    rewound.finish(shelf).map(|()| rewound)
}
