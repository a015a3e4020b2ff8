// Positions in a volume of any depth, and of this height and width.

fn coordinates(index: u32, height: u32, width: u32) -> vec3<u32> {
    return vec3(index / width / height, index / width % height, index % width);
}

fn flat_index(at: vec3<u32>, height: u32, width: u32) -> u32 {
    return (at.x * height + at.y) * width + at.z;
}
