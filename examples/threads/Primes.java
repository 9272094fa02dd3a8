import java.util.ArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.stream.IntStream;

public class Primes {
    static final int THREADS = 8, SHARE = 12_500;

    static boolean isPrime(int number) {
        for (int divisor = 2; divisor * divisor <= number; divisor++) {
            if (number % divisor == 0) return false;
        }
        return number > 1;
    }

    public static void main(String[] args) throws Exception {
        var pool = Executors.newFixedThreadPool(THREADS);
        var counts = new ArrayList<Future<Long>>();
        for (int thread = 0; thread < THREADS; thread++) {
            var numbers = IntStream.range(thread * SHARE, (thread + 1) * SHARE);
            counts.add(pool.submit(() -> numbers.filter(Primes::isPrime).count()));
        }
        pool.shutdown();
        long total = 0;
        for (var count : counts) total += count.get();
        System.out.println(total + " primes below " + THREADS * SHARE);
    }
}
