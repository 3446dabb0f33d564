use packwise_kernels::AlignedBuffer;

fn is_aligned(buffer: &AlignedBuffer) -> bool {
    buffer.as_ptr().addr().is_multiple_of(64)
}

#[test]
fn growing_keeps_the_contents_and_the_alignment() {
    let (mut buffer, mut expected) = (AlignedBuffer::default(), Vec::new());
    // Other allocations in between make the buffer move.
    let mut copies = Vec::new();
    for len in (0..40).chain([100, 1000, 100_000]) {
        expected.resize(len, 0.0);
        assert_eq!(buffer.resize(len), expected);
        expected.iter_mut().for_each(|value| *value += 1.0);
        buffer.copy_from_slice(&expected);
        copies.push(buffer.clone());
        assert!(is_aligned(&buffer) && copies.iter().all(is_aligned));
        assert_eq!(*copies[copies.len() - 1], expected);
    }
}

#[test]
fn shrinking_keeps_the_allocation_and_its_values() {
    let mut buffer = AlignedBuffer::zeroed(8);
    buffer.fill(1.0);
    assert_eq!(buffer.resize(2), [1.0; 2]);
    assert_eq!(buffer.capacity(), 8);
    assert_eq!(buffer.resize(8), [1.0; 8]);
}
