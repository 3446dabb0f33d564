// Ends every compute pass. The count stops for good at the first pass that the device dropped.

struct Parameters { before: u32 }

var<immediate> p: Parameters;
@group(0) @binding(0) var<storage, read_write> passes: u32;

@compute @workgroup_size(1)
fn main() {
    if passes == p.before {
        passes++;
    }
}
