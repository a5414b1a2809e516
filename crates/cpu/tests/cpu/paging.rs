//! Experts that are paged in from a file give the bits of those in memory, and the file is written only when it must be.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use dalsegno_cpu::{CpuBackend, CpuOptions, Paging, footprints, resident_experts};
use dalsegno_plan::{BackendError, Plan, Provenance};

use crate::experts::mixtures;
use crate::models::Seed;
use crate::{assert_same_bits, load, logits};

fn paged(plan: &Plan, folder: &Path, resident: usize) -> Result<CpuBackend, BackendError> {
    let options = CpuOptions { threads: Some(2), ..CpuOptions::default() };
    CpuBackend::paged(plan, options, Some(&Paging { folder: folder.into(), resident }))
}

fn the_file(folder: &Path) -> PathBuf {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let [path] = paths.filter(|path| path.extension().unwrap() != "lock").collect::<Vec<_>>().try_into().unwrap();
    path
}

#[test]
fn paged_experts_give_the_same_bits_however_few_are_resident() {
    let (mut seed, folder) = (Seed(11), tempfile::tempdir().unwrap());
    let plan = mixtures(&mut seed);
    let tokens = seed.tokens(40, &plan);
    let expected = logits(&mut load(&plan, 1, false), &tokens, 40);
    for (resident, chunk) in [(0, 40), (50_000, 7), (usize::MAX, 1)] {
        let ours = logits(&mut paged(&plan, folder.path(), resident).unwrap(), &tokens, chunk);
        assert_same_bits(&ours, &expected, &format!("{resident} bytes resident"));
    }
}

#[test]
fn the_file_is_kept_until_it_is_damaged_or_the_model_changes() {
    let (plan, folder) = (mixtures(&mut Seed(11)), tempfile::tempdir().unwrap());
    // The open file keeps its number from being used again.
    let open = |plan: &Plan| {
        paged(plan, folder.path(), 0).unwrap();
        fs::File::open(the_file(folder.path())).unwrap()
    };
    let number = |file: &fs::File| file.metadata().unwrap().ino();
    let first = open(&plan);
    assert_eq!(number(&open(&plan)), number(&first));

    let whole = fs::read(the_file(folder.path())).unwrap();
    assert!(whole.starts_with(b"dalsegno experts 1 "));
    let newer = [b"dalsegno experts 2", &whole[18..]].concat();
    let blank = [&whole[..100], &vec![0; whole.len() - 100]].concat();
    for damaged in [&whole[..whole.len() - 1], &newer, &blank, &[]] {
        fs::write(the_file(folder.path()), damaged).unwrap();
        open(&plan);
        assert!(fs::read(the_file(folder.path())).unwrap() == whole);
    }

    let last = open(&plan);
    let revised = Plan { provenance: Provenance { revision: "later".into(), ..Provenance::default() }, ..plan };
    assert_ne!(number(&open(&revised)), number(&last));
}

#[test]
fn a_folder_that_cannot_be_written_is_named() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let error = paged(&mixtures(&mut Seed(11)), file.path(), 0).map(drop).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()) && error.contains("experts"), "{error}");
}

#[test]
fn experts_are_paged_only_if_the_model_does_not_fit() {
    let plan = mixtures(&mut Seed(11));
    let least = |resident| footprints(&plan, resident).last().unwrap().bytes();
    assert_eq!(resident_experts(&plan, 2 * least(None)), None);
    let resident = resident_experts(&plan, least(None) - 1);
    assert!(resident.is_some() && least(resident) < least(None) - 1);
}
