//! Round trips, and files damaged in every way that a byte can be. The Python tests check against gguf-py.

use std::fs;
use std::path::Path;

use packwise_gguf::{Array, Error, FormatError, Gguf, Metadata, Strings, TensorInfo, TensorType, Value, Writer};

fn metadata() -> Metadata {
    let nested = Array::Array(vec![Array::U8(vec![1, 2]), Array::String(Strings::from_iter(["x"]))]);
    Metadata::from_iter([
        ("u8", Value::U8(200)),
        ("i16", Value::I16(-3)),
        ("u64", Value::U64(u64::MAX)),
        ("f64", Value::F64(0.1)),
        ("flag", true.into()),
        ("text", "größer".into()),
        ("floats", vec![0.5_f32, -2.0].into()),
        ("flags", vec![true, false].into()),
        ("words", Strings::from_iter(["", "a", "模型"]).into()),
        ("nested", nested.into()),
    ])
}

fn tensors() -> Vec<TensorInfo> {
    let shapes: [(_, &[usize]); 5] = [
        (TensorType::F32, &[3]),
        (TensorType::Q4_K, &[256, 2]),
        (TensorType::F16, &[4, 0]),
        (TensorType::Q8_0, &[32, 1, 3]),
        (TensorType::I8, &[]),
    ];
    shapes.iter().map(|(kind, dims)| TensorInfo::new(kind.name(), *kind, dims).unwrap()).collect()
}

fn data() -> Vec<u8> {
    (0..tensors().iter().map(TensorInfo::byte_len).sum()).map(|index: usize| index as u8).collect()
}

fn write(path: &Path, metadata: &Metadata, shard_bytes: u64) -> Vec<std::path::PathBuf> {
    let mut writer = Writer::create_split(path, metadata, &tensors(), shard_bytes).unwrap();
    data().chunks(7).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap()
}

fn sample() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::read(&write(&folder.path().join("m.gguf"), &metadata(), u64::MAX)[0]).unwrap()
}

fn problem(bytes: &[u8]) -> FormatError {
    match Gguf::from_bytes(bytes.to_vec()) {
        Err(Error::Format { problem, .. }) => problem,
        other => panic!("{other:?}"),
    }
}

fn patched(mut bytes: Vec<u8>, after: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(after.len()).position(|window| window == after.as_bytes()).unwrap() + after.len() + skip;
    bytes[at..at + new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn what_is_written_is_read_back_from_any_shard_at_any_alignment() {
    for (alignment, shard_bytes, shards) in [(32_u32, u64::MAX, 1), (1, 300, 2), (24, 1, 5), (4096, 300, 2)] {
        let folder = tempfile::tempdir().unwrap();
        let mut metadata = metadata();
        metadata.set("general.alignment", alignment);
        let paths = write(&folder.path().join("m.gguf"), &metadata, shard_bytes);
        assert_eq!((paths.len(), fs::read_dir(&folder).unwrap().count()), (shards, shards));
        for path in &paths {
            let file = Gguf::open(path).unwrap();
            assert!(metadata.iter().eq(file.metadata().iter().take(metadata.len())));
            assert!(file.tensors().iter().map(|tensor| tensor.info()).eq(&tensors()));
            assert!(file.tensors().iter().all(|tensor| tensor.offset() % alignment as usize == 0));
            let kept = file.tensors().to_vec();
            drop(file);
            kept.iter().for_each(|tensor| tensor.release());
            assert!(kept.iter().flat_map(|tensor| tensor.data()).eq(&data()));
        }
    }
}

#[test]
fn an_unfinished_writer_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.gguf");
    fs::write(&path, "old").unwrap();
    let mut writer = Writer::create(&path, &metadata(), &tensors()).unwrap();
    writer.write(&[0; 20]).unwrap();
    assert!(writer.finish().unwrap_err().to_string().contains("20 bytes"));
    assert_eq!((fs::read_dir(&folder).unwrap().count(), fs::read(&path).unwrap()), (1, b"old".to_vec()));
}

#[test]
fn a_shard_that_cannot_be_put_in_place_takes_the_others_back() {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create_split(folder.path().join("m.gguf"), &metadata(), &tensors(), 1).unwrap();
    writer.write(&data()).unwrap();
    let paths: Vec<_> = writer.paths().map(Path::to_owned).collect();
    fs::write(&paths[1], "old").unwrap();
    fs::create_dir(&paths[3]).unwrap();
    fs::write(&paths[4], "old").unwrap();
    assert!(writer.finish().unwrap_err().to_string().contains("m-00004-of-00005.gguf"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    assert_eq!([1, 4].map(|shard| fs::read(&paths[shard]).unwrap()), [b"old"; 2]);

    fs::remove_dir(&paths[3]).unwrap();
    write(&folder.path().join("m.gguf"), &metadata(), 1);
    assert_eq!((fs::read_dir(&folder).unwrap().count(), Gguf::open(&paths[1]).unwrap().tensors().len()), (5, 5));
}

#[test]
fn the_start_of_a_file_gives_its_metadata_once_the_header_is_whole() {
    let (bytes, written) = (sample(), metadata());
    let data_start = Gguf::from_bytes(bytes.clone()).unwrap().tensors()[0].offset();
    for length in 1..bytes.len() {
        match Gguf::from_start(&bytes[..length]).unwrap() {
            Some(file) => assert!(file.metadata().iter().eq(written.iter()) && length > data_start - 32),
            None => assert!(length < data_start),
        }
    }
}

#[test]
fn shards_that_are_missing_renamed_or_swapped_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let paths = write(&folder.path().join("m.gguf"), &metadata(), 1);
    let message = |path: &Path| Gguf::open(path).unwrap_err().to_string();
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert!(message(&paths[0]).contains("m-00002-of-00005.gguf is missing"));
    assert!(message(&renamed).contains("must hold -00002-of-00005"));
    fs::copy(&paths[2], &paths[1]).unwrap();
    assert!(message(&paths[0]).contains("should be shard 2 of 5, but says it is 3 of 5"));
}

#[test]
fn getters_take_any_width_and_name_the_key() {
    let mut metadata = metadata();
    assert_eq!(metadata.remove("i16"), Some(Value::I16(-3)));
    assert_eq!((metadata.require("u8"), metadata.require("u8")), (Ok(200_usize), Ok(200.0_f32)));
    assert_eq!(metadata.require("floats"), Ok(vec![0.5_f64, -2.0]));
    assert_eq!(
        metadata.require::<i8>("u8").unwrap_err().to_string(),
        "the metadata key u8 should be an integer from -128 to 127, but is the u8 200"
    );
    assert_eq!(metadata.require::<u8>("i16").unwrap_err().to_string(), "the metadata key i16 is missing");
}

#[test]
fn a_token_that_is_not_utf8_keeps_its_bytes() {
    let file = Gguf::from_bytes(patched(sample(), "words", 32, b"\xFF")).unwrap();
    let words: &Strings = file.metadata().require("words").unwrap();
    assert_eq!((&words[1], words.bytes(1), &words[2]), ("\u{FFFD}", Some(&b"\xFF"[..]), "模型"));
}

#[test]
fn impossible_tensors_are_refused() {
    // After a two-dimensional tensor's name: its rank at 0, dimensions at 4 and 12, type at 20 and offset at 24.
    let refused = |skip, number: u64| problem(&patched(sample(), "Q4_K", skip, &number.to_le_bytes()));
    assert!(matches!(refused(4, 255), FormatError::RaggedRow { .. }));
    assert!(matches!(refused(12, 1 << 60), FormatError::Overflow(_)));
    assert!(matches!(refused(24, u64::MAX - 31), FormatError::Overflow(_)));
    assert!(matches!(refused(24, 33), FormatError::Misaligned { .. }));
    assert!(matches!(refused(24, 0), FormatError::Overlap(..)));
    assert!(matches!(refused(20, 999), FormatError::UnknownType { id: 999, .. }));
}

#[test]
fn nesting_is_limited() {
    let mut bytes =
        [&b"GGUF\x03\0\0\0"[..], &0_u64.to_le_bytes(), &1_u64.to_le_bytes(), &[0; 8], &[9, 0, 0, 0]].concat();
    bytes.extend([9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(100_000));
    assert!(matches!(problem(&bytes), FormatError::Limit { what: "the nesting of arrays", .. }));
}

#[test]
fn every_cut_is_called_a_truncation() {
    let bytes = sample();
    let end = Gguf::from_bytes(bytes.clone()).unwrap().tensors().last().unwrap().offset() + 1;
    for length in 1..end {
        assert!(problem(&bytes[..length]).to_string().contains("truncated"), "{length}");
    }
}

#[test]
fn mutated_files_are_refused_or_whole() {
    let (original, mut random, mut accepted) = (sample(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..50_000 {
        let mut bytes = original.clone();
        for _ in 0..random.usize(1..4) {
            let extreme = [0, 1, 9, u64::MAX, 1 << 32, 1 << 63, random.u64(..)][random.usize(..7)].to_le_bytes();
            let (at, width) = (random.usize(..bytes.len() - 8), [1, 4, 8][random.usize(..3)]);
            bytes[at..at + width].copy_from_slice(&extreme[..width]);
        }
        if let Ok(file) = Gguf::from_bytes(bytes) {
            accepted += 1;
            assert!(file.tensors().iter().all(|tensor| tensor.data().len() == tensor.rows() * tensor.row_bytes()));
        }
    }
    assert!((5_000..45_000).contains(&accepted), "{accepted}");
}

#[test]
fn a_staged_file_holds_what_was_written_in_pieces_of_any_size() {
    use std::io::Write;

    const PAGE: usize = packwise_gguf::huge_pages::BYTES;
    let folder = tempfile::tempdir().unwrap();
    let sizes = [0, 1, PAGE - 1, 2 * PAGE + 5, PAGE, 7, PAGE - 12, PAGE, 3];
    let pieces = (1..).zip(sizes).map(|(byte, size)| vec![byte; size]).collect::<Vec<Vec<u8>>>();
    let mut file = packwise_gguf::StagedFile::create(folder.path().join("file")).unwrap();
    pieces.iter().for_each(|piece| file.write_all(piece).unwrap());
    file.commit().unwrap();
    assert!(fs::read(folder.path().join("file")).unwrap() == pieces.concat());
}

#[cfg(unix)]
#[test]
fn a_watched_file_reports_a_truncation_but_not_a_replacement() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut metadata) = (folder.path().join("m.gguf"), metadata());
    metadata.set("general.alignment", 65536_u32);
    let write_and_watch = || Gguf::open(&write(&path, &metadata, u64::MAX)[0]).inspect(Gguf::watch).unwrap();
    let (replaced, truncated) = (write_and_watch(), write_and_watch());
    fs::File::options().write(true).open(&path).unwrap().set_len(100).unwrap();

    assert_eq!(replaced.tensors()[0].data(), &data()[..12]);
    assert!(replaced.check_unchanged().is_ok());
    assert_eq!(truncated.tensors()[0].data(), [0; 12]);
    assert!(matches!(truncated.check_unchanged(), Err(Error::Changed { .. })));
}
