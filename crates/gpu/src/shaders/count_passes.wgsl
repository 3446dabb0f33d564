// Ends every compute pass. Once the device has dropped a pass, the count never advances again.

struct Parameters { before: u32 }

var<immediate> p: Parameters;
@bind var<storage, read_write> passes: u32;

@compute @workgroup_size(1)
fn main() {
    if passes == p.before {
        passes++;
    }
}
