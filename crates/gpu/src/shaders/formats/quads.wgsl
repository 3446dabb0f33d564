// Wide loads, for the formats whose blocks are aligned to 16 bytes.

@bind var<storage> quads: array<vec4u>;
