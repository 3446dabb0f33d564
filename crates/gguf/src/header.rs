//! Parses one shard's header, and checks that every tensor lies inside the file.

use crate::cursor::{Cursor, check_limit};
use crate::{FormatError, Metadata, TensorInfo, TensorType, limits, sniff};

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";

pub(crate) struct Header {
    pub(crate) version: u32,
    pub(crate) metadata: Metadata,
    /// Each tensor with its offset from the start of the file.
    pub(crate) tensors: Vec<(TensorInfo, usize)>,
}

impl Header {
    /// `bytes` are the start of a file of `size` bytes.
    pub(crate) fn parse(bytes: &[u8], size: usize) -> Result<Self, FormatError> {
        if !bytes.starts_with(MAGIC) {
            return Err(sniff::diagnose(bytes));
        }
        let mut cursor = Cursor::new(bytes);
        cursor.fixed::<4>()?;
        let version = match cursor.u32()? {
            version @ (2 | 3) => version,
            version if matches!(version.swap_bytes(), 1..=3) => return Err(FormatError::BigEndian),
            version => return Err(FormatError::Version(version)),
        };
        let tensor_count = check_limit("the tensor count", cursor.u64()?, limits::TENSORS)?;
        let key_count = check_limit("the key count", cursor.u64()?, limits::KEYS)?;

        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            cursor.inside = "the metadata".into();
            let key = cursor.name()?;
            if metadata.get(&key).is_some() {
                return Err(FormatError::Duplicate { what: "key", name: key });
            }
            cursor.inside = format!("the value of {key:?}");
            let value = cursor.value(&key)?;
            metadata.set(key, value);
        }

        cursor.inside = "the table of tensors".into();
        let mut tensors = (0..tensor_count).map(|_| read_tensor(&mut cursor)).collect::<Result<Vec<_>, _>>()?;
        resolve_offsets(&mut tensors, cursor.position(), alignment(&metadata)?, size)?;
        Ok(Self { version, metadata, tensors })
    }
}

pub(crate) fn alignment(metadata: &Metadata) -> Result<usize, FormatError> {
    match metadata.optional("general.alignment")?.unwrap_or(32) {
        alignment @ 1..=limits::ALIGNMENT => Ok(alignment),
        alignment => Err(FormatError::Alignment(alignment)),
    }
}

fn read_tensor(cursor: &mut Cursor) -> Result<(TensorInfo, usize), FormatError> {
    let name = cursor.name()?;
    let size = |number: u64| usize::try_from(number).map_err(|_| FormatError::Overflow(name.clone()));
    let rank = check_limit("a tensor's count of dimensions", cursor.u32()?.into(), limits::DIMENSIONS)?;
    let dims = (0..rank).map(|_| size(cursor.u64()?)).collect::<Result<Vec<_>, _>>()?;
    let id = cursor.u32()?;
    let kind = TensorType::from_id(id).ok_or_else(|| unsupported_type(name.clone(), id))?;
    let offset = size(cursor.u64()?)?;
    Ok((TensorInfo::new(name, kind, &dims)?, offset))
}

fn unsupported_type(tensor: String, id: u32) -> FormatError {
    let (kind, instead) = match id {
        4 => ("Q4_2", TensorType::Q4_0),
        5 => ("Q4_3", TensorType::Q4_1),
        31 => ("Q4_0_4_4", TensorType::Q4_0),
        32 => ("Q4_0_4_8", TensorType::Q4_0),
        33 => ("Q4_0_8_8", TensorType::Q4_0),
        36 => ("IQ4_NL_4_4", TensorType::IQ4_NL),
        37 => ("IQ4_NL_4_8", TensorType::IQ4_NL),
        38 => ("IQ4_NL_8_8", TensorType::IQ4_NL),
        _ => return FormatError::UnknownType { tensor, id },
    };
    FormatError::RemovedType { tensor, kind, instead }
}

/// Turns offsets from the start of the data into offsets from the start of the file, and checks them.
fn resolve_offsets(
    tensors: &mut [(TensorInfo, usize)],
    header_end: usize,
    alignment: usize,
    size: usize,
) -> Result<(), FormatError> {
    let data_start = header_end.next_multiple_of(alignment);
    let mut spans = Vec::with_capacity(tensors.len());
    for (info, offset) in tensors {
        if !offset.is_multiple_of(alignment) {
            return Err(FormatError::Misaligned { tensor: info.name().into(), offset: *offset, alignment });
        }
        let end = offset.checked_add(data_start).and_then(|start| start.checked_add(info.byte_len()));
        let end = end.ok_or_else(|| FormatError::Overflow(info.name().into()))?;
        *offset += data_start;
        spans.push((*offset, end, &*info));
    }
    spans.sort_unstable_by_key(|&(start, end, _)| (start, end));
    if let Some(pair) = spans.windows(2).find(|pair| is_wide_q2_0(pair[0].2, pair[1].0 - pair[0].0, alignment)) {
        return Err(FormatError::WideQ2_0(pair[0].2.name().into()));
    }
    if let Some(needed) = spans.iter().map(|&(_, end, _)| end).max().filter(|&needed| needed > size) {
        return Err(FormatError::TruncatedData { size, needed });
    }
    match spans.windows(2).find(|pair| pair[0].1 > pair[1].0) {
        Some(pair) => Err(FormatError::Overlap(pair[0].2.name().into(), pair[1].2.name().into())),
        None => Ok(()),
    }
}

/// Whether a tensor has `room` for just the blocks that PrismML's fork once stored under Q2_0's id: 128 values in 34
/// bytes.
fn is_wide_q2_0(info: &TensorInfo, room: usize, alignment: usize) -> bool {
    info.kind() == TensorType::Q2_0
        && room < info.byte_len()
        && room == (info.values() / 128 * 34).next_multiple_of(alignment)
}
