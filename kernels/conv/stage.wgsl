// Lays images, or filters, out for the tiled product: channels last, in whole octets, and with the
// padding made real. Eight neighbours along k are then one load, which needs no test of bounds.
//
// With HALVES the values become f16, each image scaled by its `image_scale`. PARTS workgroups share
// an image.

@uses conv/space;
@requires const OCTETS_EACH: u32;
@requires var staged_quads: array<vec4<u32>>;
@requires fn image_scale(image: u32) -> f32;
@requires fn note_largest(image: u32, own: f32);
@requires fn x(index: u32) -> f32;

@varying override PARTS: u32;
@varying override CHANNELS: u32;
@varying override PITCH: u32; // octets from one staged image to the next
override HALVES: bool;
// Whether the images were staged before, without their scales.
override IS_REPEAT: bool;

// Staged pixel p along an axis is the input's p × STEP - PAD.
@varying override IN_D: u32;
@varying override IN_H: u32;
@varying override IN_W: u32;
@varying override STAGED_D: u32;
@varying override STAGED_H: u32;
@varying override STAGED_W: u32;
override STEP_D: u32;
override STEP_H: u32;
override STEP_W: u32;
@varying override PAD_D: u32;
@varying override PAD_H: u32;
@varying override PAD_W: u32;

fn run(group: u32) {
    const STEP = OCTETS_EACH * THREADS;
    let image = group / PARTS;
    if IS_REPEAT && image_scale(image) == 1.0 {
        return;
    }
    var own = vec4(0.0);
    for (var first = group % PARTS * STEP; first < PITCH; first += PARTS * STEP) {
        @unroll for (var i = 0u; i < OCTETS_EACH; i++) {
            let values = stage_octet(image, min(first + i * THREADS + thread, PITCH - 1u));
            own = max(own, max(finite_magnitudes(values[0]), finite_magnitudes(values[1])));
        }
    }
    note_largest(image, max4(own));
}

fn finite_magnitudes(values: vec4<f32>) -> vec4<f32> {
    return select(vec4(0.0), abs(values), are_finite(values));
}

fn stage_octet(image: u32, within: u32) -> mat2x4<f32> {
    // Neighbouring threads take a few octets of one pixel, and then the next pixels. So both the
    // reads and the writes of a subgroup fill whole memory sectors.
    let octets = div_ceil(CHANNELS, 8u);
    let together = select(select(1u, 2u, octets % 2u == 0u), 4u, octets % 4u == 0u);
    let pixels = STAGED_D * STAGED_H * STAGED_W;
    let pixel = within / together % pixels;
    let octet = within / together / pixels * together + within % together;

    let extents = vec3(IN_D, IN_H, IN_W);
    let staged = coordinates(pixel, STAGED_H, STAGED_W);
    let at = staged * vec3(STEP_D, STEP_H, STEP_W) - vec3(PAD_D, PAD_H, PAD_W);
    let is_inside = all(at < extents);
    let first = flat_index(min(at, extents - 1u), IN_H, IN_W);
    let factor = image_scale(image);
    var values: mat2x4<f32>;
    @unroll for (var k = 0u; k < 8u; k++) {
        let channel = octet * 8u + k;
        let value = x((image * CHANNELS + min(channel, CHANNELS - 1u)) * IN_D * IN_H * IN_W + first);
        values[k / 4u][k % 4u] = select(0.0, value * factor, is_inside && channel < CHANNELS);
    }

    // What follows an image's last pixel is zeros.
    let place = image * PITCH + select(within, pixel * octets + octet, octet < octets);
    if HALVES {
        staged_quads[place] = pack_octet(values);
    } else {
        staged_quads[place * 2u] = bitcast<vec4<u32>>(values[0]);
        staged_quads[place * 2u + 1u] = bitcast<vec4<u32>>(values[1]);
    }
    return values;
}
