//! The file of a model's repacked experts: a header, then their matrices as they would lie in memory.
//!
//! It is written under another name and renamed when it is whole, and never changed afterwards, so it can be mapped.
//! The header names everything that its bytes depend on. A file with another header is written again.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use dalsegno_plan::{BackendError, Matrix, Plan, Rows};
use memmap2::Mmap;

use super::{Packed, STRIP};
use crate::pool::{Disjoint, Pool};

/// Rises with every change to the header or to how matrices are packed.
const FORMAT: u32 = 1;
/// A multiple of any size of page.
pub const HEADER_BYTES: usize = 64 << 10;
/// Matrices that are packed again and compared whenever the file is opened.
const SAMPLES: usize = 8;

/// Maps the plan's file in `folder`, which it writes first if need be.
pub fn map(folder: &Path, plan: &Plan, matrices: &[Packed], pool: &mut Pool) -> Result<Mmap, BackendError> {
    let place = blake3::hash(plan.provenance.place.as_bytes()).to_hex();
    let contents: Vec<_> = plan.matrices.iter().zip(matrices).filter(|(_, packed)| packed.is_paged).collect();
    let file = ExpertFile {
        path: folder.join(format!("{}.experts", &place[..32])),
        header: header(plan, &contents),
        contents,
    };

    // Another process may be writing the same file.
    let lock = fs::create_dir_all(folder).and_then(|()| File::create(file.path.with_extension("lock")));
    let _lock = lock.and_then(|lock| lock.lock().map(|()| lock)).map_err(|cause| file.error(&cause))?;
    if let Some(map) = file.open()? {
        return Ok(map);
    }
    file.write(pool)?;
    file.open()?.ok_or_else(|| file.error(&io::Error::other("it does not read back as it was written")))
}

fn header(plan: &Plan, contents: &[(&Matrix, &Packed)]) -> String {
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{} {:?}", env!("CARGO_PKG_VERSION"), plan.provenance).as_bytes());
    for (matrix, packed) in contents {
        hasher.update(format!("{matrix:?} {}", packed.start).as_bytes());
    }
    format!("dalsegno experts {FORMAT} {}\n", hasher.finalize())
}

struct ExpertFile<'a> {
    path: PathBuf,
    header: String,
    /// In the order of the file. There is at least one.
    contents: Vec<(&'a Matrix, &'a Packed)>,
}

impl ExpertFile<'_> {
    fn len(&self) -> u64 {
        self.contents.last().map_or(0, |(_, last)| last.extent().end as u64)
    }

    /// `None` unless it is there and fits the plan.
    fn open(&self) -> Result<Option<Mmap>, BackendError> {
        let Ok(file) = File::open(&self.path) else { return Ok(None) };
        let holds = |bytes: &[u8], start: usize| {
            let mut stored = vec![0; bytes.len()];
            file.read_exact_at(&mut stored, start as u64).is_ok() && stored == bytes
        };
        if !file.metadata().is_ok_and(|it| it.len() == self.len()) || !holds(self.header.as_bytes(), 0) {
            return Ok(None);
        }
        for (source, packed) in self.contents.iter().step_by(self.contents.len().div_ceil(SAMPLES)) {
            if !holds(&pack(source, packed)?, packed.start) {
                return Ok(None);
            }
        }
        // SAFETY: a file of this name is only ever replaced, never changed.
        unsafe { Mmap::map(&file) }.map(Some).map_err(|cause| self.error(&cause))
    }

    fn write(&self, pool: &mut Pool) -> Result<(), BackendError> {
        let partial = self.path.with_extension("partial");
        // The old one's room may be needed.
        let _ = fs::remove_file(&self.path);
        let written =
            File::create(&partial).map_err(|cause| self.error(&cause)).and_then(|file| self.fill(&file, pool));
        let result = written.and_then(|()| fs::rename(&partial, &self.path).map_err(|cause| self.error(&cause)));
        result.inspect_err(|_| drop(fs::remove_file(&partial)))
    }

    fn fill(&self, file: &File, pool: &mut Pool) -> Result<(), BackendError> {
        let failure = OnceLock::new();
        let write =
            |bytes: &[u8], start: usize| file.write_all_at(bytes, start as u64).map_err(|cause| self.error(&cause));
        pool.run(self.contents.len(), &|range| {
            for (source, packed) in self.contents[range].iter().take_while(|_| failure.get().is_none()) {
                if let Err(error) = pack(source, packed).and_then(|bytes| write(&bytes, packed.start)) {
                    failure.get_or_init(|| error);
                }
            }
        });
        failure.into_inner().map_or_else(|| write(self.header.as_bytes(), 0), Err)?;
        file.sync_data().map_err(|cause| self.error(&cause))
    }

    fn error(&self, cause: &io::Error) -> BackendError {
        BackendError::Device(format!(
            "the model's experts do not fit in memory, and their {} MiB cannot be kept in {}: {cause}",
            self.len() >> 20,
            self.path.display()
        ))
    }
}

/// The bytes of a whole matrix.
fn pack(source: &Matrix, packed: &Packed) -> Result<Vec<u8>, BackendError> {
    let (mut bytes, mut rows, alone) = (vec![0; packed.bytes()], Rows::default(), Packed { start: 0, ..*packed });
    let memory = Disjoint::new(&mut bytes);
    for first in (0..packed.rows).step_by(STRIP) {
        // SAFETY: nothing else has this memory.
        unsafe { alone.fill_strip(source, first, &mut rows, &memory) }?;
    }
    Ok(bytes)
}
